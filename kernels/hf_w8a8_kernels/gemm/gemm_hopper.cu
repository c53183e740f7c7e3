// The INT8 GEMM for Hopper, for more than 64 rows.
//
// One block stays on each multiprocessor and works through its share of the tiles. Its warps have three roles. One
// fills a ring of stages by TMA. Two fetch each tile's column scales. CONSUMERS groups of four multiply 64 rows each.
//
// L2's bandwidth and the card's power set the pace. So two blocks may form a pair, whose tiles lie below each other.
// Each then loads half of their weights, for both.

constexpr int BLOCK_M = 64 * CONSUMERS, BLOCK_K = 128 * DEPTH, BOX = 64 * 128;
constexpr int SLOT = 16 * 128;  // a warp's 16 rows of 64 results, on their way out

struct Shared {
  char stages[STAGES][DEPTH][(CONSUMERS + BLOCK_N / 64) * BOX];
  char slots[4 * CONSUMERS][SLOTS][SLOT];
  float column_scales[BLOCK_N], biases[BLOCK_N];
  u64 filled[STAGES], drained[STAGES], columns_filled, columns_drained;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int N>
struct Width {
  static constexpr int value = N;
};

// The order of this block's work, which all roles follow. Tiles run down bands, so those in flight share operands.
template <typename Job>
DEVICE void work_through(const Arguments& a, Job job) {
  const int pair = blockIdx.x / PAIR, pairs = gridDim.x / PAIR, rank = blockIdx.x % PAIR;
  const int down = ceil_div(a.M, BLOCK_M * PAIR), across = ceil_div(a.N, BLOCK_N), tiles = down * across;
  const int band = 4096 / (BLOCK_M * PAIR);
  auto do_tile = [&](int tile, int strip, auto width) {
    const int first = tile / (band * across) * band, inside = tile % (band * across), height = min(down - first, band);
    const int row = ((first + inside % height) * PAIR + rank) * BLOCK_M;
    job(row, inside / height * BLOCK_N + strip * width.value, width);
  };
  // A last round that would leave half of the multiprocessors idle is cut into strips.
  const int whole = tiles - (BLOCK_N == 256 && tiles % pairs * 2 <= pairs ? tiles % pairs : 0);
  for (int tile = pair; tile < whole; tile += pairs) do_tile(tile, 0, Width<BLOCK_N>());
  if constexpr (BLOCK_N == 256) {
    if (pair < 2 * (tiles - whole)) do_tile(whole + pair / 2, pair % 2, Width<128>());
  }
}

// TMA is slow past the edge of a tensor, so the last rows are computed together with some before them.
DEVICE int first_loaded_row(const Arguments& a, int row) { return min(row, (int)a.M - 64); }

DEVICE void load_operands(Shared& shared, const Arguments& a, const TensorMap* codes, const TensorMap* weights[3]) {
  const int rank = blockIdx.x % PAIR;
  Pipeline<STAGES> stage;
  prefetch_map(codes), prefetch_map(weights[0]);
  wait_for_previous_kernel();
  work_through(a, [&](int row, int column, auto width) {
    constexpr int BOXES = width.value / 64;
    const TensorMap* maps[BOXES];
    int weight_rows[BOXES];
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      const Source<64> source(a, column + 64 * box);
      maps[box] = source.part == 0 ? weights[0] : source.part == 1 ? weights[1] : weights[2];
      weight_rows[box] = source.exists ? source.row : 0;  // any will do, since its scales are zero
    }
#pragma unroll 1
    for (int k = 0; k < (int)a.K; k += BLOCK_K, stage.advance()) {
      const u32 boxes = address(shared.stages[stage.index]), filled = address(&shared.filled[stage.index]);
      auto load = [&](int box, const TensorMap* map, int first_row, bool is_shared) {
#pragma unroll
        for (int deep = 0; deep < DEPTH; ++deep) {
          const u32 target = boxes + deep * sizeof(shared.stages[0][0]) + box * BOX;
          if (!is_shared) load_box(target, map, first_row, k + 128 * deep, filled);
          if (is_shared && box % 2 == rank) load_box_for_pair(target, map, first_row, k + 128 * deep, filled);
        }
      };
      wait(address(&shared.drained[stage.index]), stage.phase ^ 1);
      arrive_expecting(filled, (CONSUMERS + BOXES) * DEPTH * BOX);
#pragma unroll
      for (int box = 0; box < BOXES; ++box) load(CONSUMERS + box, maps[box], weight_rows[box], PAIR > 1);
#pragma unroll
      for (int box = 0; box < CONSUMERS; ++box) load(box, codes, first_loaded_row(a, row + 64 * box), false);
    }
  });
}

DEVICE void load_columns(Shared& shared, const Arguments& a) {
  const int thread = threadIdx.x % 64;
  Pipeline<1> pipeline;
  work_through(a, [&](int, int column, auto width) {
    constexpr int RUNS = width.value / 64;
    float2 factors[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      factors[run] = Source<64>(a, column + 64 * run + thread).scale_and_bias(a);
    }
    wait(address(&shared.columns_drained), pipeline.phase ^ 1);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      shared.column_scales[64 * run + thread] = factors[run].x;
      shared.biases[64 * run + thread] = factors[run].y;
    }
    arrive(address(&shared.columns_filled));
    pipeline.advance();
  });
}

// A warp's way out for its 16 rows, 64 columns at a time. A lane's `results` are the pairs of `stage_rows`.
template <typename T>
struct Writer {
  static constexpr bool ADDS_STAGED = STAGED && HAS_ADDEND;
  Shared& shared;
  const Arguments& a;
  const TensorMap* map;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), width = GATED ? a.N / 2 : a.N;
  Pipeline<SLOTS> slot;

  // In pieces of 16 bytes, as `write` adds them.
  DEVICE void fetch_addend(uint4 (&pieces)[4], int row, int column) {
    asm volatile("" : "+r"(row), "+r"(column));  // no registers are free for addresses that are worked out early
    const T* source = a.addend + (i64)(row + lane / 8) * width + min(column + lane % 8 * 8, width - 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) pieces[i] = __ldcg((const uint4*)(source + (i64)width * 4 * i));
  }

  DEVICE void write(const float2 (&results)[8][2], const uint4 (&addend)[4], int row, int column) {
    if constexpr (STAGED) {
      char* staged = shared.slots[warp][slot.index];
      slot.advance();
      if (lane == 0) wait_for_stores<SLOTS - 1>();
      __syncwarp();
      stage(staged, results, addend);
      show_writes_to_tma();
      __syncwarp();
      if (lane == 0) store_box(address(staged), map, row, column);
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int at = column + i / 4 * 8 + lane % 4 * 2 + i % 2, half = i / 2 % 2;
        const float2 pair = results[i / 4][half];
        const i64 offset = (i64)(row + 8 * half + lane / 4) * width + at;
        if (at < width) a.out[offset] = finish(i % 2 ? pair.y : pair.x, HAS_ADDEND ? a.addend[offset] : T());
      }
    }
  }

  // Swizzled as the output's map says.
  DEVICE void stage(char* staged, const float2 (&results)[8][2], const uint4 (&addend)[4]) {
    if constexpr (WRITES_CODES) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int run = i / 2, row = i % 2 * 8 + lane / 4;
        const float2 pair = results[run][i % 2];
        char* piece = staged + row * 64 + (run / 2 ^ row / 2 % 4) * 16;
        *(unsigned short*)(piece + run % 2 * 8 + lane % 4 * 2) = code_of(pair.x) | code_of(pair.y) << 8;
      }
    } else {
      stage_rows(staged, [&](int run, int half) { return T::pack(results[run][half].x, results[run][half].y); });
      if (HAS_ADDEND) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 4 * i + lane / 8;
          uint4& piece = *(uint4*)(staged + row * 128 + (lane % 8 ^ row % 8) * 16);
          const uint4 x = piece, y = addend[i];
          piece = {T::add(x.x, y.x), T::add(x.y, y.y), T::add(x.z, y.z), T::add(x.w, y.w)};
        }
      }
    }
  }
};

DEVICE void multiply_tiles(Shared& shared, const Arguments& a, const TensorMap* out) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), steps = ceil_div(a.K, BLOCK_K);
  Writer<Out> writer{shared, a, out};
  Pipeline<STAGES> stage;
  Pipeline<1> columns;
  auto release = [&](u32 index) {
    if (PAIR == 1 && lane == 0) arrive(address(&shared.drained[index]));
    if (PAIR == 2 && lane < 2) arrive_in_block(address(&shared.drained[index]), lane);
  };
  work_through(a, [&](int tile_row, int column, auto width) {
    constexpr int CHUNKS = width.value / 64;
    const int first_row = tile_row + warp / 4 * 64, row = first_loaded_row(a, first_row) + warp % 4 * 16;
    const float* scales = a.scales + (row + lane / 4) * (int)a.scale_stride;
    const float row_scales[2] = {__ldcg(scales), __ldcg(scales + 8 * (int)a.scale_stride)};
    uint4 addend[CHUNKS][4] = {};
    int sums[width.value / 2] = {};  // with undefined sums, NVRTC 12.6 and 12.8 make each product wait for the last

    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, previous = stage.index, stage.advance()) {
      const u32 boxes = address(shared.stages[stage.index]);
      const u64 left = describe_matrix(boxes + warp / 4 * BOX), right = describe_matrix(boxes + CONSUMERS * BOX);
      wait(address(&shared.filled[stage.index]), stage.phase);
      begin_products();
#pragma unroll
      for (int i = 0; i < BLOCK_K / 32; ++i) {
        const int offset = (i / 4 * sizeof(shared.stages[0][0]) + i % 4 * 32) / 16;
        multiply(sums, left + offset, right + offset, step > 0 || i > 0);
      }
      end_products();
      // One step stays in flight; the one before it has finished with its stage.
      wait_for_products<1>();
      if (step > 0) release(previous);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS * writer.ADDS_STAGED; ++chunk) {
        if (step == min(2 * chunk, steps - 1)) writer.fetch_addend(addend[chunk], row, column + 64 * chunk);
      }
    }
    wait(address(&shared.columns_filled), columns.phase);
    wait_for_products<0>();
    settle(sums);
    release(previous);

    auto scaled = [&](int run, int half) {
      const int at = 8 * run + lane % 4 * 2;
      const float2 scale = *(float2*)&shared.column_scales[at], bias = *(float2*)&shared.biases[at];
      const float x = (float)sums[4 * run + 2 * half] * scale.x * row_scales[half];
      const float y = (float)sums[4 * run + 2 * half + 1] * scale.y * row_scales[half];
      return HAS_BIAS ? float2{x + bias.x, y + bias.y} : float2{x, y};
    };
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 1 + GATED) {
      const int out_column = (column + 64 * chunk) / (1 + GATED);
      if (first_row >= (int)a.M || out_column >= writer.width) break;
      float2 results[8][2];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float2& result = results[i / 2][i % 2] = scaled(8 * chunk + i / 2, i % 2);
        if constexpr (GATED) {
          const float2 up = scaled(8 * chunk + 8 + i / 2, i % 2);
          result = {activate<GATE, ROUGH>(result.x) * up.x, activate<GATE, ROUGH>(result.y) * up.y};
        }
      }
      writer.write(results, addend[chunk], row, out_column);
    }
    __syncwarp();
    if (lane == 0) arrive(address(&shared.columns_drained));
    columns.advance();
  });
  if (STAGED && lane == 0) wait_for_stores<0>();
}

extern "C" __global__ __launch_bounds__(128 * CONSUMERS + 128, 1) CLUSTER void hopper_gemm(
    const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap weight_0,
    const __grid_constant__ TensorMap weight_1, const __grid_constant__ TensorMap weight_2,
    const __grid_constant__ TensorMap out, const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(address(&shared.filled[stage]), 1);
      init_barrier(address(&shared.drained[stage]), 4 * CONSUMERS * PAIR);
    }
    init_barrier(address(&shared.columns_filled), 64);
    init_barrier(address(&shared.columns_drained), 4 * CONSUMERS);
    publish_barriers();
  }
  __syncthreads();
  if (PAIR > 1) sync_cluster();

  constexpr bool MOVES_REGISTERS = CONSUMERS * BLOCK_N > 256, IS_CROWDED = CONSUMERS * BLOCK_N > 512;
  if (threadIdx.x >= 128 * CONSUMERS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(IS_CROWDED ? 32 : 40));
    if (threadIdx.x == 128 * CONSUMERS) {
      const TensorMap* weights[3] = {&weight_0, &weight_1, &weight_2};
      load_operands(shared, a, &codes, weights);
    } else if (threadIdx.x >= 128 * CONSUMERS + 64) {
      wait_for_previous_kernel();
      load_columns(shared, a);
    }
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : IS_CROWDED ? 160 : 152));
    if (STAGED && threadIdx.x == 0) prefetch_map(&out);
    wait_for_previous_kernel();
    // A producer that starts beside this kernel keeps its small L1, and is then slower on wide rows.
    if (a.N <= 8192) let_next_kernel_start();
    multiply_tiles(shared, a, &out);
  }
  // A block must outlast its partner's arrivals at its barriers.
  __syncwarp();
  if (PAIR > 1) sync_cluster();
}
