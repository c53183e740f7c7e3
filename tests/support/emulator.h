// `instructions.cuh`, clusters and CUDA's built-in names for a CPU, after the PTX manual. A block's threads are coroutines.
//
// An asynchronous copy spoils its target at once and lands as late as it may, so a missing wait or barrier shows.

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
using std::max, std::min;

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __shared__
#define __align__(bytes)
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
struct { u32 x; } threadIdx, blockIdx, gridDim;
extern "C" { alignas(128) char memory[232448]; }

struct Copy { u32 target; const void* source; };
struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 17);
  std::deque<std::vector<Copy>> groups{1};
  bool has_ended = false;
};
struct Barrier { u32 arrived = 0, round = 0; };
static std::vector<Thread> threads;
static ucontext_t scheduler;
static Barrier of_block, of_warps[32];
static u32 shared_limit;

inline void meet(Barrier& barrier, u32 count) {
  const u32 round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&threads[threadIdx.x].context, &scheduler);
}
inline void __syncthreads() { meet(of_block, threads.size()); }
inline void __syncwarp() { meet(of_warps[threadIdx.x / 32], 32); }

template <typename T>
std::array<T, 32> of_all_lanes(T own) {
  static std::array<T, 32> offered[32];
  offered[threadIdx.x / 32][threadIdx.x % 32] = own;
  __syncwarp();
  const auto all = offered[threadIdx.x / 32];
  __syncwarp();
  return all;
}

template <typename To, typename From>
To bits_as(From from) { To to; return memcpy(&to, &from, sizeof to), to; }
template <typename T> T __ldcg(const T* at) { return *at; }
template <typename T> T __shfl_sync(u32, T own, int lane) { return of_all_lanes(own)[lane]; }
template <typename T> T __shfl_xor_sync(u32, T own, int bits) { return of_all_lanes(own)[threadIdx.x % 32 ^ bits]; }
template <typename T> T __shfl_down_sync(u32, T own, int by) { return of_all_lanes(own)[min(threadIdx.x % 32 + by, 31u)]; }
inline u32 __reduce_max_sync(u32, u32 own) { auto all = of_all_lanes(own); return *std::max_element(&all[0], &all[32]); }
inline u32 __ballot_sync(u32, bool own) {
  u32 bits = 0, lane = 0;
  for (bool each : of_all_lanes(own)) bits |= each << lane++;
  return bits;
}
inline u32 __float_as_uint(float x) { return bits_as<u32>(x); }
inline float __uint_as_float(u32 x) { return bits_as<float>(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline void atomicAdd(int* at, int more) { *at += more; }
inline int min(int x, u32 y) { return min((u32)x, y); }
inline u32 __byte_perm(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (((u64)high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline u32 address(const void* shared) { return (const char*)shared - memory; }
inline int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_line(const void*) {}
inline void prefetch_run(const void*, int) {}
inline u64 evicted_first() { return 0; }
inline float sum_over_warp(float sum) {
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}
inline float larger_or_nan(float x, float y) { return x != x || x > y ? x : y; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return 1 / sqrtf(x); }

inline void load_piece(u32 target, const void* source, bool exists, u64 = 0) {
  if (target % 16 || target + 16 > shared_limit || (u64)source % 16) abort();
  memset(memory + target, 0x55, 16);
  threads[threadIdx.x].groups.back().push_back({target, exists ? source : nullptr});
}
inline void end_pieces() { threads[threadIdx.x].groups.emplace_back(); }
template <int PENDING>
void wait_for_pieces() {
  for (auto& groups = threads[threadIdx.x].groups; groups.size() > PENDING + 1; groups.pop_front()) {
    for (auto [target, source] : groups.front()) *(uint4*)(memory + target) = source ? *(uint4*)source : uint4{};
  }
}

// Blocks run one after another. So a grid of clusters runs twice, and gets what was sent the first time.
struct Message { u32 block, target; std::vector<char> bytes; };
static std::vector<Message> sent, delivered;
static u32 cluster = 1, expected_bytes;
inline void init_barrier(u32, int) {}
inline void publish_barriers() {}
inline void sync_cluster() { __syncthreads(); }
inline void arrive_expecting(u32, int bytes) { expected_bytes = bytes; }
template <typename T>
void send_to_block(u32 rank, u32 target, T values, u32) {
  if (rank >= cluster || target % sizeof(T)) abort();
  sent.push_back({blockIdx.x / cluster * cluster + rank, target, {(char*)&values, (char*)(&values + 1)}});
}
inline void wait(u32, u32) {
  u32 count = 0;
  for (const auto& [block, target, bytes] : delivered) {
    if (block == blockIdx.x) memcpy(memory + target, bytes.data(), bytes.size()), count += bytes.size();
  }
  if (delivered.size() && count != expected_bytes) abort();
}

inline void load_matrices(u32 (&matrices)[4], u32 row) {
  const auto rows = of_all_lanes(*(std::array<u32, 4>*)(memory + row));
  for (int i = 0; i < 4; ++i) matrices[i] = rows[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

// A lane's four sums, from each lane's four words of the left operand and two of the right.
template <typename Element, typename Sum>
std::array<Sum, 4> warp_product(std::array<u32, 6> words) {
  const auto all = of_all_lanes(words);
  std::array<Sum, 4> sums{};
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) {
      typedef std::array<Element, 4 / sizeof(Element)> Word;
      const auto left = bits_as<Word>(all[4 * row + k % 4][i / 2 + k / 4 * 2]);
      const auto right = bits_as<Word>(all[4 * column + k % 4][4 + k / 4]);
      for (u32 j = 0; j < left.size(); ++j) sums[i] += (Sum)left[j] * (Sum)right[j];
    }
  }
  return sums;
}

inline void multiply(int (&sums)[4], u32 a, u32 b, u32 c, u32 d, u32 right, u32 next_right) {
  const auto more = warp_product<signed char, int>({a, b, c, d, right, next_right});
  for (int i = 0; i < 4; ++i) sums[i] += more[i];
}

struct bfloat16 {
  unsigned short bits;
  operator float() const { return __uint_as_float((u32)bits << 16); }
  static u32 rounded(float x) { return (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16 & 1)) >> 16; }
  static u32 pack(float low, float high) { return rounded(low) | rounded(high) << 16; }
  static u32 add(u32 pair, u32 other) {
    const auto x = bits_as<std::array<bfloat16, 2>>(pair), y = bits_as<std::array<bfloat16, 2>>(other);
    return pack(x[0] + y[0], x[1] + y[1]);
  }
  static float4 multiply(uint4 left, u32 right, u32 next_right, float4 sums = {}) {
    const auto more = warp_product<bfloat16, float>({left.x, left.y, left.z, left.w, right, next_right});
    return {sums.x + more[0], sums.y + more[1], sums.z + more[2], sums.w + more[3]};
  }
};
typedef float float32;
typedef signed char int8;

// Whether it stayed within its shared memory. Each warp runs as far ahead of the next as it can.
inline bool run_grid(void (*kernel)(), u32 blocks, u32 count, u32 shared_bytes) {
  static void (*body)();
  body = kernel, gridDim.x = blocks, shared_limit = shared_bytes;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(memory, 0x33, sizeof memory);
    threads = std::vector<Thread>(count);
    for (Thread& thread : threads) {
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, [] { body(), threads[threadIdx.x].has_ended = true; }, 0);
    }
    while (std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return !thread.has_ended; })) {
      for (u32 warp = 0, round; warp < count / 32; warp += round == of_warps[warp].round) {
        round = of_warps[warp].round;
        for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; ++threadIdx.x) {
          if (!threads[threadIdx.x].has_ended) swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
      }
    }
    if (std::any_of(memory + shared_bytes, std::end(memory), [](char byte) { return byte != 0x33; })) return false;
  }
  delivered = delivered.empty() ? sent : std::vector<Message>(), sent.clear();
  return delivered.empty() || run_grid(kernel, blocks, count, shared_bytes);
}
