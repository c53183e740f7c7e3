// The instructions of sm_80 and newer, one function each. Addresses in shared memory are 32-bit. No header is needed.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Programmatic dependent launch. Without it, a kernel starts when the one before has ended.

constexpr bool OVERLAP = __CUDA_ARCH__ >= 900;

DEVICE void wait_for_previous_kernel() {
  if constexpr (OVERLAP) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void let_next_kernel_start() {
  if constexpr (OVERLAP) asm volatile("griddepcontrol.launch_dependents;");
}

// Draws 128 bytes into L2.
DEVICE void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Pieces of 16 bytes, moved by their threads.

// For what is read once, so that it pushes nothing else out of L2.
DEVICE u64 evicted_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Zeros, unless the piece `exists`.
DEVICE void load_piece(u32 target, const void* source, bool exists, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               ::"r"(target), "l"(source), "r"(exists ? 16 : 0), "l"(policy) : "memory");
}

// For what several blocks read. The rest of its line is drawn into L2.
DEVICE void load_piece(u32 target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "r"(exists ? 16 : 0) : "memory");
}

DEVICE void end_pieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_pieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows by 16 bytes, as a product takes them. Each lane names one row.
DEVICE void load_matrices(u32 (&matrices)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3]) : "r"(row) : "memory");
}

// A warp's product of 16 x 32 and 32 x 8 codes.
DEVICE void multiply(int (&sums)[4], u32 upper, u32 lower, u32 next_upper, u32 next_lower, u32 right, u32 next_right) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper), "r"(lower), "r"(next_upper), "r"(next_lower), "r"(right), "r"(next_right));
}

DEVICE float sum_over_warp(float sum) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

DEVICE float larger_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Approximations.

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Number types, under torch's names.

struct bfloat16 {
  unsigned short bits;
  DEVICE operator float() const { return __uint_as_float((u32)bits << 16); }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE u32 add(u32 pair, u32 other) {
    // Before Hopper there is no plain sum of these.
    asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(pair) : "r"(other), "r"(0x3F803F80));
    return pair;
  }
  // A warp's product of 16 x 16 and 16 x 8, plus the `sums`.
  static DEVICE float4 multiply(uint4 left, u32 right, u32 next_right, float4 sums = {}) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right), "r"(next_right));
    return sums;
  }
};

struct float16 {
  unsigned short bits;
  DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE u32 add(u32 pair, u32 other) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
  }
  // A warp's product of 16 x 16 and 16 x 8, plus the `sums`.
  static DEVICE float4 multiply(uint4 left, u32 right, u32 next_right, float4 sums = {}) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right), "r"(next_right));
    return sums;
  }
};

typedef float float32;
typedef signed char int8;
