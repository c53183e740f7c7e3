// A block's way from one row of 16-bit values to its codes: a norm or an activation, the divisor, the rotation.
// The bits do not depend on how many warps share the row.

enum class Norm { none, rms, rms_plus_one, layer };

struct Rounding {
  const void *gains, *offsets;  // of the norm
  const float* divisor;
  i64 width, weights_are_steady;
  double eps;
};

// Where the warps meet. A row with a norm has at most 32 runs of a warp.
struct Room {
  float sums[32], squares[32];
  u32 largest[16];
};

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

  // The square of a fast reciprocal root, as in Triton's kernels.
  DEVICE void invert_divisors() {
    for_each([&](float&, int run, int i) {
      const float root = HAS_DIVISOR ? fast_rsqrt(start_of(run) < width ? divisors[run].at[i] : 1.0f) : 1.0f;
      divisors[run].at[i] = root * root;
    });
  }

  // After it, the next row may be fetched.
  DEVICE void take_row() {
    for_each([&](float& value, int run, int i) { value = inputs[run].at[i]; });
  }

  template <bool OF_SQUARES>
  DEVICE float mean(float (&room)[32]) {
    float sums[RUNS] = {};
    for_each([&](float& value, int run, int) { sums[run] = fmaf(value, OF_SQUARES ? value : 1.0f, sums[run]); });
#pragma unroll
    for (int run = 0; run < RUNS; ++run) room[WARPS * run + threadIdx.x / 32] = sum_over_warp(sums[run]);
    __syncthreads();
    return __fdividef(sum_over_warp(lane < WARPS * RUNS ? room[lane] : 0.0f), width);
  }

  DEVICE void normalize(Room& room) {
    if (KIND == Norm::layer) {
      const float shift = mean<false>(room.sums);
      for_each([&](float& value, int run, int) { value = start_of(run) < width ? value - shift : 0.0f; });
    }
    const float factor = fast_rsqrt(mean<true>(room.squares) + (float)rounding.eps);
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

  // The result is rounded to T, as that of a separate layer would be.
  template <Gate FUNCTION = Gate::none>
  DEVICE void compute(Room& room) {
    if (KIND != Norm::none) normalize(room);
    if (FUNCTION != Gate::none) for_each([&](float& value, int, int) { value = activate<FUNCTION, false>(value); });
    for_each([&](float& value, int run, int i) {
      if (i % 2 || !HAS_DIVISOR || (KIND == Norm::none && FUNCTION == Gate::none)) return;
      const u32 pair = T::pack(value, values[run][i + 1]);
      value = T{(unsigned short)pair}, values[run][i + 1] = T{(unsigned short)(pair >> 16)};
    });
  }

  DEVICE void store(T* row) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      auto pair = [&](int i) { return T::pack(values[run][i], values[run][i + 1]); };
      if (start_of(run) < width) *(uint4*)(row + start_of(run)) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // Gives the scale.
  DEVICE float round(char* codes, int padded_width, Room& room) {
    if (HAS_DIVISOR) for_each([&](float& value, int run, int i) { value *= divisors[run].at[i]; });
#pragma unroll
    for (int run = 0; run < RUNS; ++run) rotate(values[run]);

    // As an integer, the largest magnitude keeps a NaN.
    float largest = 0x1p-100f;
    for_each([&](float& value, int, int) { largest = larger_or_nan(largest, fabsf(value)); });
    u32 bits = __reduce_max_sync(~0u, __float_as_uint(largest));
    if (WARPS > 1) {
      room.largest[threadIdx.x / 32] = bits;
      __syncthreads();
      bits = __reduce_max_sync(~0u, room.largest[lane % WARPS]);
    }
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
