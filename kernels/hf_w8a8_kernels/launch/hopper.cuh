// Hopper's instructions, one function each. Addresses in shared memory are 32-bit. No header is needed.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Programmatic dependent launch.

DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Barriers.

// A place in a ring of barriers.
template <int LENGTH>
struct Pipeline {
  u32 index = 0, phase = 0;
  DEVICE void advance() {
    if (++index == LENGTH) index = 0, phase ^= 1;
  }
};

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE void wait(u32 barrier, u32 phase) {
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
      ::"r"(barrier), "r"(phase) : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}"
      ::"r"(barrier), "r"(rank) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Boxes of a matrix, moved by TMA.

DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

DEVICE void load_box(u32 target, const TensorMap* map, int row, int column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
      ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

DEVICE void load_box_for_pair(u32 target, const TensorMap* map, int row, int column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3) : "memory");
}

DEVICE void load_box_of_head(u32 target, const TensorMap* map, int batch, int head, int row, int column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(barrier) : "memory");
}

DEVICE void load_run(u32 target, const void* source, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

DEVICE void show_writes_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_box(u32 source, const TensorMap* map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
      ::"l"(map), "r"(column), "r"(row), "r"(source) : "memory");
}

DEVICE void store_box_of_head(u32 source, const TensorMap* map, int batch, int head, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5]; cp.async.bulk.commit_group;"
      ::"l"(map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(source) : "memory");
}

// Until at most PENDING of this thread's stores still read their source.
template <int PENDING>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// A warp's 16 x 64 results of 16 bits, swizzled for TMA. A lane's `pair(run, half)` is columns 8 * run + 2 * (lane % 4)
// and the next, of row 8 * half + lane / 4.
template <typename Pairs>
DEVICE void stage_rows(char* box, Pairs pair) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int run = 0; run < 8; run += 2) {
    const u32 piece = address(box) + lane % 16 * 128 + ((run + lane / 16) ^ lane % 8) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(piece), "r"(pair(run, 0)), "r"(pair(run, 1)), "r"(pair(run + 1, 0)), "r"(pair(run + 1, 1))
                 : "memory");
  }
}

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

DEVICE void end_pieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_pieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp's product of 16 x 32 and 32 x 8 codes.
DEVICE void multiply(int (&sums)[4], u32 upper, u32 lower, u32 next_upper, u32 next_lower, u32 right, u32 next_right) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper), "r"(lower), "r"(next_upper), "r"(next_lower), "r"(right), "r"(next_right));
}

// Products of four warps. cuda_source.py writes out their `multiply`.

// Rows of 128 bytes, swizzled as TMA leaves them. A product across the rows finds their next 128 bytes at `next_box`.
DEVICE u64 describe_matrix(u32 address, u32 next_box = 16) {
  return (address & 0x3FFFF) >> 4 | next_box << 12 | 64ull << 32 | 1ull << 62;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler takes a product for finished when it is issued. This keeps it from reading the sums before the wait.
DEVICE void settle(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// For sums that the next product overwrites: it frees their registers until then.
DEVICE void forget(int& sum) { asm volatile("" : "=r"(sum)); }
DEVICE void forget(float& sum) { asm volatile("" : "=f"(sum)); }

template <typename Sum, int COUNT>
DEVICE void settle(Sum (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) settle(sums[i]);
}

template <typename Sum, int COUNT>
DEVICE void forget(Sum (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) forget(sums[i]);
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
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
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
};

typedef float float32;
typedef signed char int8;
