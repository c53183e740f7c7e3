// The INT8 GEMM for up to 8 rows, whose time is that of reading the weight.
//
// Memory would stand idle during the small kernels between two of these. So a block fills its ring with weights while
// those still run. The kernel before it must not let it start while anything may still write weights or their scales.
//
// A block has a few tiles of 16 of the weight's rows. A step takes 128 bytes of each for every warp. Warps load what
// they multiply themselves, and meet only at the end, when each thread finishes one column.

constexpr int ROWS = 8, WARPS = 8, THREADS = 32 * WARPS, STEP = 128 * WARPS;

// `Arguments::M` rows of sums and of codes follow it.
struct Shared {
  uint4 stages[STAGES][WARPS][16][8];
  const char* weight_rows[THREADS];
  u64 codes_arrived;
};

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

extern "C" __global__ __launch_bounds__(THREADS, 2) void streaming_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  const int M = a.M, K = a.K, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int stride = ceil_div(K, STEP) * STEP + 64;  // two rows of codes then fill the banks
  Shared& shared = *(Shared*)memory;
  int* totals = (int*)(memory + sizeof(Shared));
  char* codes = (char*)(totals + M * THREADS);

  const int all_tiles = ceil_div(a.N, 16), share = ceil_div(all_tiles, gridDim.x);
  const int tiles = min(share, all_tiles - blockIdx.x * share), column = 16 * blockIdx.x * share + threadIdx.x;
  const Source<8> source(a, column);
  const Part& part = a.parts[source.exists ? source.part : 0];
  shared.weight_rows[threadIdx.x] = part.weight + (source.exists ? (i64)source.row * K : 0);
  for (int row = 0; row < M; ++row) totals[row * THREADS + threadIdx.x] = 0;
  const u32 arrived = address(&shared.codes_arrived);
  if (threadIdx.x == 0) init_barrier(arrived, 1), publish_barriers();
  __syncthreads();

  const u64 policy = evicted_first();
  Cursor loaded;
  auto load_step = [&] {
    if (loaded.tile < tiles) {
      const int k = loaded.k + 128 * warp + 16 * (lane % 8);
#pragma unroll
      for (int row = lane / 8, i = 0; i < 4; ++i, row += 4) {
        const uint4* target = &shared.stages[loaded.stage][warp][row][lane % 8 ^ row % 2 * 4];
        load_piece(address(target), shared.weight_rows[16 * loaded.tile + row] + min(k, K - 16), k < K, policy);
      }
      loaded.advance(K);
    }
    end_pieces();
  };
  for (int stage = 0; stage < STAGES; ++stage) {
    // A longer queue would hold up the small kernels' own loads.
    wait_for_pieces<1>();
    load_step();
  }
  const bool is_column = threadIdx.x < 16 * tiles;
  const float2 factors = is_column ? source.scale_and_bias(a) : float2{};

  wait_for_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    arrive_expecting(arrived, M * K);
    for (int row = 0; row < M; ++row) load_run(address(codes + row * stride), a.codes + row * K, K, arrived);
  }
  const int width = GATED ? a.N / 2 : a.N, out_column = GATED ? column / 16 * 8 + column % 8 : column;
  const bool writes = is_column && out_column < width && !(GATED && column & 8);
  float row_scales[ROWS];
  Out addends[ROWS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row < M) row_scales[row] = __ldcg(a.scales + row * a.scale_stride);
    if (HAS_ADDEND && row < M && writes) addends[row] = a.addend[(i64)row * width + out_column];
  }
  wait(arrived, 0);

  // The order along K is free, so a thread takes its operands in pieces of 16 bytes. The weights past K are zeros.
  const int group = lane / 4, member = lane % 4;
  const char* own_codes = codes + min(group, M - 1) * stride + 128 * warp + 16 * member;
  int sums[4] = {};
  for (Cursor read; read.tile < tiles;) {
    wait_for_pieces<STAGES - 1>();
    __syncwarp();
    const auto& rows = shared.stages[read.stage][warp];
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
    if (writes) a.out[(i64)row * width + out_column] = finish(result, addends[row]);
  }
}
