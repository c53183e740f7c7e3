// The activations of activation.py, for the gate of a GEMM.

enum class Gate { none, silu, gelu, gelu_tanh, gelu_quick, relu, relu2 };

template <bool ROUGH>
DEVICE float times_sigmoid(float x, float gate) {
  if (ROUGH) return fmaf(0.5f * x, fast_tanh(0.5f * gate), 0.5f * x);
  return x * fast_reciprocal(1.0f + fast_exp2(gate * -1.4426950408889634f));
}

// ROUGH takes the hardware's tanh, which is good to 11 bits.
template <Gate FUNCTION, bool ROUGH>
DEVICE float activate(float x) {
  if (FUNCTION == Gate::silu) return times_sigmoid<ROUGH>(x, x);
  if (FUNCTION == Gate::gelu_tanh) return times_sigmoid<ROUGH>(x, 1.5957691216057308f * (x + 0.044715f * x * x * x));
  if (FUNCTION == Gate::gelu_quick) return times_sigmoid<ROUGH>(x, 1.702f * x);
  if (FUNCTION == Gate::relu) return x < 0.0f ? 0.0f : x;
  if (FUNCTION == Gate::relu2) return x < 0.0f ? 0.0f : x * x;
  return 0.5f * x * (1.0f + erff(0.7071067811865476f * x));
}
