// The activations of activation.py, for the gate of the Hopper GEMM.

enum class Gate { none, silu, gelu, gelu_tanh, gelu_quick, relu, relu2 };

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <bool ROUGH>
DEVICE float times_sigmoid(float x, float gate) {
  if (ROUGH) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * gate));
    return fmaf(0.5f * x, tanh, 0.5f * x);
  }
  float share;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.0f + fast_exp2(gate * -1.4426950408889634f)));
  return x * share;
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
