// `norm_quantize` of one row of 16-bit values, with the rotation, by all threads of a block. Each block of the streaming
// GEMM does it for itself, which takes less time than another launch.

enum class Norm { none, rms, rms_plus_one, layer };

struct Rounding {
  const void *gains, *offsets;  // of the norm
  const float* divisor;
  i64 width, weights_are_steady;
  double eps;
};

// Over the block. Each call needs a `room` of its own, for a value from each warp.
template <int WARPS, typename Value, typename Join>
DEVICE Value reduce(Value value, Value* room, Join join) {
  if (threadIdx.x % 32 == 0) room[threadIdx.x / 32] = value;
  __syncthreads();
  value = room[0];
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp) value = join(value, room[warp]);
  return value;
}

// A thread has RUNS runs of 8 values, and a warp's run is four blocks of the rotation.
template <typename T, int WARPS, int RUNS, Norm KIND, bool HAS_OFFSETS, bool HAS_DIVISOR>
struct RowRounder {
  template <typename Value>
  struct alignas(16) Run {
    Value at[8];
  };
  const Rounding& rounding;
  const int lane = threadIdx.x % 32, width = rounding.width;
  Run<T> inputs[RUNS], gains[RUNS], offsets[RUNS];
  Run<float> divisors[RUNS];
  float values[RUNS][8];

  static DEVICE int start_of(int run) { return 8 * (32 * WARPS * run + threadIdx.x); }

  // Zeros past the row's end.
  template <typename Value>
  DEVICE void fetch(Run<Value> (&runs)[RUNS], const void* vector) {
#pragma unroll
    for (int i = 0; i < RUNS * sizeof(Value) / 2; ++i) {
      const int start = start_of(i / (sizeof(Value) / 2));
      const uint4* source = (const uint4*)((const Value*)vector + start) + i % (sizeof(Value) / 2);
      ((uint4*)runs)[i] = start < width ? __ldcg(source) : uint4{};
    }
  }

  DEVICE void fetch_weights() {
    if (KIND != Norm::none) fetch(gains, rounding.gains);
    if (HAS_OFFSETS) fetch(offsets, rounding.offsets);
    if (HAS_DIVISOR) fetch(divisors, rounding.divisor);
  }

  DEVICE void fetch_row(const void* row) { fetch(inputs, row); }

  template <typename Job>
  DEVICE void for_each(Job job) {
#pragma unroll
    for (int i = 0; i < 8 * RUNS; ++i) job(values[i / 8][i % 8], i / 8, i % 8);
  }

  DEVICE float mean(float sum, u32* room) const {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    return __fdividef(reduce<WARPS>(sum, (float*)room, [](float x, float y) { return x + y; }), width);
  }

  DEVICE void normalize(u32* room) {
    if (KIND == Norm::layer) {
      float sum = 0.0f;
      for_each([&](float& value, int, int) { sum += value; });
      const float shift = mean(sum, room + WARPS);
      for_each([&](float& value, int run, int) { value = start_of(run) < width ? value - shift : 0.0f; });
    }
    float squares[2] = {};
    for_each([&](float& value, int, int i) { squares[i % 2] += value * value; });
    const float factor = fast_rsqrt(mean(squares[0] + squares[1], room) + (float)rounding.eps);
    for_each([&](float& value, int run, int i) {
      const float gain = gains[run].at[i];
      value = value * factor * (KIND == Norm::rms_plus_one ? 1.0f + gain : gain);
      if (HAS_OFFSETS) value += offsets[run].at[i];
    });
  }

  // The Sylvester matrix treats each bit of a value's place alike. A product with the matrix of 16 takes bits 1 to 4,
  // across four lanes. It leaves bits 0 and 5 inside a thread, and each thread with two runs of four.
  DEVICE void rotate(float (&run)[8]) const {
    const float eighth = __popc(lane / 8 & lane % 4) % 2 ? -0.125f : 0.125f;
    const u32 pair = T::pack(eighth, lane / 4 % 2 ? -eighth : eighth);
    const uint4 matrix = {pair, pair, pair, pair ^ 0x80008000};
    const float4 even = T::multiply(matrix, T::pack(run[0], run[4]), T::pack(run[2], run[6]));
    const float4 odd = T::multiply(matrix, T::pack(run[1], run[5]), T::pack(run[3], run[7]));
    const float low[4] = {even.x + odd.x, even.x - odd.x, even.z + odd.z, even.z - odd.z};
    const float high[4] = {even.y + odd.y, even.y - odd.y, even.w + odd.w, even.w - odd.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) run[i] = low[i] + high[i], run[4 + i] = low[i] - high[i];
  }

  // Gives the scale. `room` is for 3 * WARPS words.
  DEVICE float round(char* codes, int padded_width, u32* room) {
    for_each([&](float& value, int run, int i) { value = inputs[run].at[i]; });
    if (KIND != Norm::none) normalize(room + WARPS);
    if (HAS_DIVISOR) {
      for_each([&](float& value, int run, int i) {
        const float root = fast_rsqrt(start_of(run) < width ? divisors[run].at[i] : 1.0f);
        value = (KIND == Norm::none ? value : (float)T{(unsigned short)T::pack(value, 0.0f)}) * (root * root);
      });
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) rotate(values[run]);

    // As an integer, the largest magnitude keeps a NaN.
    u32 bits = 0x0D800000;
    for_each([&](float& value, int, int) { bits = max(bits, __float_as_uint(value) & 0x7FFFFFFF); });
    bits = reduce<WARPS>(__reduce_max_sync(~0u, bits), room, [](u32 x, u32 y) { return max(x, y); });
    const float scale = bits < 0x7F800000 ? __uint_as_float(bits) * (1.0f / 127.0f) : __uint_as_float(0x7FC00000);
    const float inverse = 1.0f / scale;
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      // Adding 1.5 * 2**23 rounds half to even and leaves the integer in the low bits.
      auto code = [&](int j) { return __float_as_uint(values[i / 2][i % 2 * 4 + j] * inverse + 12582912.0f); };
      const u32 four = __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
      const int at = start_of(i / 2) - 8 * lane + 64 * (lane % 4) + 32 * (i % 2) + lane / 4 * 4;
      if (at < padded_width) *(u32*)(codes + at) = four;
    }
    return scale;
  }
};
