// The INT8 GEMM for up to 8 rows, whose time is that of reading the weight.
//
// Memory would stand idle during the small kernels between two of these. So a block fills its ring with weights while
// those still run. The kernel before it must not let it start while anything may still write weights or their scales.
//
// A block has a few tiles of 16 of the weight's rows. A step takes 128 bytes of each for every warp. Warps load what
// they multiply themselves, and meet only at the end, when each thread finishes one column.
//
// With RUNS, `Arguments::codes` is one row of floats, which each block rounds. With EXPERTS, each pair of a token and
// an expert is a product of one row, and has blocks of its own.

constexpr int ROWS = RUNS || EXPERTS ? 1 : 8, WARPS = 8, THREADS = 32 * WARPS, STEP = 128 * WARPS;

struct Pairs {
  const i64* index;
  i64 experts, to_a_row, blocks;  // `blocks` for each
};

// `Arguments::M` rows of sums and of codes follow it, and then as many stages of the ring as the block will use.
struct alignas(128) Shared {
  const char* weight_rows[THREADS];
  Room room;
};
typedef uint4 Stage[WARPS][16][8];

// Counts steps along a tile's rows, and then tiles.
struct Cursor {
  int tile = 0, k = 0, stage = 0;
  DEVICE bool advance(int K) {
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    k = k + STEP < K ? k + STEP : 0;
    tile += k == 0;
    return k == 0;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RUNS > 2 && HAS_OFFSETS ? 1 : 2) void streaming_gemm(
    const __grid_constant__ Arguments a, const __grid_constant__ Rounding rounding, const __grid_constant__ Pairs pairs) {
  extern __shared__ __align__(128) char memory[];
  const int M = ROWS == 1 ? 1 : a.M, K = a.K, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int stride = ceil_div(K, STEP) * STEP + 64;  // two rows of codes then fill the banks
  Shared& shared = *(Shared*)memory;
  int* totals = (int*)(memory + sizeof(Shared));
  char* codes = (char*)(totals + M * THREADS);
  Stage* stages = (Stage*)(codes + M * stride + M % 2 * 64);

  // Without a quantizing kernel in between, the one before may have written the weights or chosen the experts.
  const bool waits_first = RUNS ? !rounding.weights_are_steady : EXPERTS;
  if (waits_first) wait_for_previous_kernel();
  if (RUNS && !EXPERTS) let_next_kernel_start();
  const int blocks = EXPERTS ? pairs.blocks : gridDim.x, pair = EXPERTS ? blockIdx.x / blocks : 0;
  const int block = blockIdx.x - pair * blocks, input_row = EXPERTS ? pair / (int)pairs.to_a_row : 0;
  const i64 expert = EXPERTS ? __ldcg(pairs.index + pair) : 0;
  if (EXPERTS && (expert < 0 || expert >= pairs.experts)) return wait_for_previous_kernel();

  RowRounder<Input, WARPS, RUNS ? RUNS : 1, NORM, HAS_OFFSETS, HAS_DIVISOR> rounder{rounding};
  const Input* floats = (const Input*)a.codes + input_row * rounding.width;
  if (RUNS && !OVERLAP) rounder.fetch_row(floats);
  if (RUNS) rounder.fetch_weights();

  const int all_tiles = ceil_div(a.N, 16), share = ceil_div(all_tiles, blocks);
  const int tiles = min(share, all_tiles - block * share), column = 16 * block * share + threadIdx.x;
  Source<8> source(a, column);
  source.row += expert * (GATED ? 2 * a.half : a.N);
  const Part& part = a.parts[source.exists ? source.part : 0];
  shared.weight_rows[threadIdx.x] = part.weight + (source.exists ? (i64)source.row * K : 0);
  for (int row = 0; row < M; ++row) totals[row * THREADS + threadIdx.x] = 0;
  __syncthreads();

  const u64 policy = evicted_first();
  Cursor loaded;
  auto load_step = [&] {
    if (loaded.tile < tiles) {
      const int k = loaded.k + 128 * warp + 16 * (lane % 8);
#pragma unroll
      for (int row = lane / 8, i = 0; i < 4; ++i, row += 4) {
        const uint4* target = &stages[loaded.stage][warp][row][lane % 8 ^ row % 2 * 4];
        load_piece(address(target), shared.weight_rows[16 * loaded.tile + row] + min(k, K - 16), k < K, policy);
      }
      loaded.advance(K);
    }
    end_pieces();
  };
  for (int stage = 0; stage < STAGES; ++stage) {
    // A longer queue would hold up the small kernels' own loads.
    if (OVERLAP && !waits_first) wait_for_pieces<IN_FLIGHT - 1>();
    load_step();
  }
  const bool is_column = threadIdx.x < 16 * tiles;
  float2 factors = is_column && OVERLAP && !waits_first ? source.scale_and_bias(a) : float2{};

  wait_for_previous_kernel();
  let_next_kernel_start();
  if (RUNS && OVERLAP) rounder.fetch_row(floats);
  const int width = GATED ? a.N / 2 : a.N, out_column = GATED ? column / 16 * 8 + column % 8 : column;
  const bool writes = is_column && out_column < width && !(GATED && column & 8);
  float row_scales[ROWS];
  Out addends[ROWS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (!RUNS && row < M) row_scales[row] = __ldcg(a.scales + (input_row + row) * a.scale_stride);
    if (HAS_ADDEND && row < M && writes) addends[row] = a.addend[(i64)row * width + out_column];
  }
  if (!RUNS) {
    const uint4* given = (const uint4*)(a.codes + (i64)input_row * K);
#pragma unroll 4
    for (int i = threadIdx.x; i < M * K / 16; i += THREADS) {
      *(uint4*)(codes + 16 * i + (M == 1 ? 0 : i / (K / 16) * (stride - K))) = __ldcg(given + i);
    }
  }
  if (is_column && (!OVERLAP || waits_first)) factors = source.scale_and_bias(a);
  if (RUNS) {
    rounder.invert_divisors();
    rounder.take_row();
    rounder.compute(shared.room);
    row_scales[0] = rounder.round(codes, K, shared.room);
  }
  __syncthreads();

  // The order along K is free, so a thread takes its operands in pieces of 16 bytes. The weights past K are zeros.
  const int group = lane / 4, member = lane % 4;
  const char* own_codes = codes + min(group, M - 1) * stride + 128 * warp + 16 * member;
  int sums[4] = {};
  for (Cursor read; read.tile < tiles;) {
    wait_for_pieces<STAGES - 1>();
    __syncwarp();
    const auto& rows = stages[read.stage][warp];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = (4 * half + member) ^ group % 2 * 4;
      const uint4 upper = rows[group][piece], lower = rows[group + 8][piece];
      const uint4 right = *(const uint4*)(own_codes + read.k + 64 * half);
      multiply(sums, upper.x, lower.x, upper.y, lower.y, right.x, right.y);
      multiply(sums, upper.z, lower.z, upper.w, lower.w, right.z, right.w);
    }
    __syncwarp();
    load_step();
    if (const int first = 16 * read.tile + group; read.advance(K)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (const int row = 2 * member + i % 2; row < M) atomicAdd(totals + row * THREADS + first + i / 2 * 8, sums[i]);
        sums[i] = 0;
      }
    }
  }
  __syncthreads();

#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row >= M) break;
    float result = (float)totals[row * THREADS + threadIdx.x] * factors.x * row_scales[row];
    if (HAS_BIAS) result += factors.y;
    if (GATED) result = activate<GATE, ROUGH>(result) * __shfl_down_sync(~0u, result, 8);
    if (writes) a.out[(i64)(pair + row) * width + out_column] = finish(result, addends[row]);
  }
}
