// The activations of activation.py.

enum class Gate { none, silu, gelu, gelu_tanh, gelu_quick, relu, relu2 };

template <bool ROUGH>
DEVICE float times_sigmoid(float x, float gate) {
  if (ROUGH) return fmaf(0.5f * x, fast_tanh(0.5f * gate), 0.5f * x);
  return x * fast_reciprocal(1.0f + fast_exp2(gate * -1.4426950408889634f));
}

DEVICE float gelu(float x) {
  const float size = fabsf(x), fit[] = {0.0071943982f, -0.052131699f, -0.45962004f, -1.1509823f, -1.0000051f};
  float power = -0.00048763117f;
#pragma unroll
  for (int i = 0; i < 5; ++i) power = fmaf(size, power, fit[i]);
  return fmaf(-size, fast_exp2(power), fmaxf(x, 0.0f));
}

// ROUGH takes the hardware's tanh, which is good to 11 bits.
template <Gate FUNCTION, bool ROUGH>
DEVICE float activate(float x) {
  if (FUNCTION == Gate::silu) return times_sigmoid<ROUGH>(x, x);
  if (FUNCTION == Gate::gelu_tanh) return times_sigmoid<ROUGH>(x, 1.5957691216057308f * (x + 0.044715f * x * x * x));
  if (FUNCTION == Gate::gelu_quick) return times_sigmoid<ROUGH>(x, 1.702f * x);
  if (FUNCTION == Gate::relu) return x < 0.0f ? 0.0f : x;
  if (FUNCTION == Gate::relu2) return x < 0.0f ? 0.0f : x * x;
  return gelu(x);
}
