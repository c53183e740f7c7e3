// The instructions that only Hopper has, one function each.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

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

// The same place in another block of the cluster.
DEVICE u32 in_block(u32 rank, u32 place) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(place) : "r"(rank));
  return place;
}

DEVICE void arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, barrier)) : "memory");
}

DEVICE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Writes to another block's shared memory, and counts the bytes on its `barrier`.
DEVICE void send_to_block(u32 rank, u32 target, float2 values, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               ::"r"(in_block(rank, target)), "f"(values.x), "f"(values.y), "r"(in_block(rank, barrier)) : "memory");
}

DEVICE void send_to_block(u32 rank, u32 target, float4 values, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(in_block(rank, target)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
               "r"(in_block(rank, barrier)) : "memory");
}

// Draws a multiple of 16 bytes into L2.
DEVICE void prefetch_run(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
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
