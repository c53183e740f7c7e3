// What the GEMMs share. cuda.py defines `Out`, `Bias`, `Factor` and the names in capitals that no file here does.

constexpr bool GATED = GATE != Gate::none, WRITES_CODES = sizeof(Out) == 1;

struct Part {
  const char* weight;
  const float* scale;
  const Bias* bias;
  const float* out_scale;
  i64 start;  // its first column, or past the last for a part that is absent
};

struct Arguments {
  const char* codes;
  const float* scales;
  const Factor* factor;
  const Out* addend;
  Out* out;
  Part parts[3];
  i64 scale_stride, M, N, K, half;
};

// Which of the weights' rows a tile's column stands for, and whether it is more than padding.
//
// With a gate, its columns and those that it multiplies take turns in runs, so that a tile holds both and writes only
// their product. N then counts both halves, each padded with zeros to a multiple of 64.
template <int RUN>
struct Source {
  int part, row, column;
  bool exists;

  DEVICE Source(const Arguments& a, u32 tile_column) {
    const int inside_half = tile_column / (2 * RUN) * RUN + tile_column % RUN;
    column = GATED ? inside_half + tile_column / RUN % 2 * (int)a.half : tile_column;
    exists = GATED ? inside_half < (int)a.half : column < (int)a.N;
    part = (column >= (int)a.parts[1].start) + (column >= (int)a.parts[2].start);
    row = column - (int)a.parts[part].start;
  }

  // A factor, or the step of an INT8 output, is folded into both. With a gate, `factor` divides the second half.
  DEVICE float2 scale_and_bias(const Arguments& a) const {
    const Part& own = a.parts[part];
    float factor = 1.0f;
    if (HAS_FACTOR && !GATED && exists) factor = a.factor[column];
    if (HAS_FACTOR && GATED && exists && column >= (int)a.half) {
      factor = __fdividef(1.0f, a.factor[column - (int)a.half]);
    }
    if (WRITES_CODES) factor = 1.0f / *own.out_scale;
    return {exists ? own.scale[row] * factor : 0.0f, HAS_BIAS && exists ? (float)own.bias[row] * factor : 0.0f};
  }
};

DEVICE u32 code_of(float steps) {
  // Adding 1.5 * 2**23 rounds half to even and leaves the integer in the low bits.
  return __float_as_uint(fminf(fmaxf(steps, RELU ? 0.0f : -127.0f), 127.0f) + 12582912.0f) & 0xFF;
}

// The result is rounded before the addend joins it, as in separate layers.
template <typename T>
DEVICE T finish(float result, T addend) {
  if constexpr (WRITES_CODES) {
    return code_of(result);
  } else if constexpr (sizeof(T) == 2) {
    const u32 bits = T::pack(result, 0.0f);
    return {(unsigned short)(HAS_ADDEND ? T::add(bits, addend.bits) : bits)};
  } else {
    return HAS_ADDEND ? result + addend : result;
  }
}
