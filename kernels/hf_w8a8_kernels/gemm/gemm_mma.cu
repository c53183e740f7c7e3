// The INT8 GEMM on `mma.sync`: for all GPUs but Hopper, and there for up to 64 rows.
//
// A block has one tile. All its threads fill a ring of stages, and each warp multiplies WARP_M rows by WARP_N columns.
// A small tile has few such parts, so SLICES warps split each stage's K between them. Their sums meet in shared memory,
// which needs neither a workspace nor a second launch.

constexpr int WARP_N = BLOCK_N < 64 ? BLOCK_N : 64, ACROSS = BLOCK_N / WARP_N, PARTS = BLOCK_M / WARP_M * ACROSS;
constexpr int THREADS = 32 * PARTS * SLICES, STEPS = BLOCK_K / 32 / SLICES, STAGE = (BLOCK_M + BLOCK_N) * BLOCK_K;
constexpr int PIECES = BLOCK_K / 16, PASS = THREADS / PIECES;  // of a row; the rows that the threads load at once
constexpr int CODE_LOADS = BLOCK_M / PASS, LOADS = CODE_LOADS + BLOCK_N / PASS;
constexpr int TALL = WARP_M / 16, WIDE = WARP_N / 8, RUNS = WARP_N / 32 / (1 + GATED);
constexpr bool READS_WEIGHTS_ONCE = OVERLAP && BLOCK_M <= 32;  // or twice, at the same time
static_assert(BLOCK_M % PASS == 0 && BLOCK_N % PASS == 0 && STEPS % 2 == 0 && RUNS > 0);

struct Shared {
  union {
    char stages[STAGES * STAGE];
    int4 sums[SLICES > 1 ? SLICES - 1 : 1][SLICES > 1 ? TALL * WIDE : 1][32 * PARTS];
  };
  float2 scales_and_biases[BLOCK_N];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Swizzled, so that one piece of eight rows covers all banks.
DEVICE u32 place(int row, int piece) { return row * BLOCK_K + 16 * (piece ^ (BLOCK_K == 64 ? row / 2 % 4 : row % 8)); }

// A thread gets two columns of each product. The weights' rows are shuffled so that those of four products make a run
// of eight neighbours, which it can store at once.
DEVICE int column_at(int row) { return row / 32 * 32 + row % 8 / 2 * 8 + row / 8 % 4 * 2 + row % 2; }

struct alignas(WRITES_CODES ? 8 : 16) Run {
  Out values[8];
};

struct Loader {
  const char* rows[LOADS];
  u32 existing = 0;  // a bit for each
  const int K, row = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
  const u32 stages;

  DEVICE Loader(const Arguments& a, int first_row, int first_column, u32 stages) : K(a.K), stages(stages) {
#pragma unroll
    for (int i = 0; i < CODE_LOADS; ++i) {
      const int own = first_row + row + i * PASS;
      rows[i] = a.codes + (own < (int)a.M ? (i64)own * K : 0);
      existing |= (own < (int)a.M) << i;
    }
#pragma unroll
    for (int i = CODE_LOADS; i < LOADS; ++i) {
      const Source<32> source(a, first_column + column_at(row + (i - CODE_LOADS) * PASS));
      rows[i] = source.exists ? a.parts[source.part].weight + (i64)source.row * K : a.parts[0].weight;
      existing |= source.exists << i;
    }
  }

  // Past any edge it gives zeros. Many loads of one last row would queue up in L2.
  DEVICE void load(int stage, int k, int begin, int end) const {
    k += 16 * piece;
    const u32 offset = min(k, K - 16), wanted = k < K ? existing : 0;
#pragma unroll
    for (int i = begin; i < end; ++i) {
      const u32 target = stages + stage * STAGE + place(row + i * PASS % 8, piece) + i * PASS / 8 * 8 * BLOCK_K;
      if (READS_WEIGHTS_ONCE && i >= CODE_LOADS) {
        load_piece(target, rows[i] + offset, wanted >> i & 1, evicted_first());
      } else {
        load_piece(target, rows[i] + offset, wanted >> i & 1);
      }
    }
  }
};

// The fragments of each step are fetched during the products of the one before.
DEVICE void multiply_tile(int (&sums)[TALL][WIDE][4], const Loader& loader, int row, int column, int slice) {
  const int lane = threadIdx.x % 32, piece = 2 * STEPS * slice;
  const u32 of_codes = place(row + lane % 16, piece + lane / 16);
  const u32 of_weights = place(BLOCK_M + column + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2);
  u32 left[2][TALL][4], right[2][WIDE / 2][4];
  auto fetch = [&](int stage, int step) {
    const u32 start = loader.stages + stage * STAGE;
    const u32 codes = start + (of_codes ^ 32 * step), weights = start + (of_weights ^ 32 * step);
#pragma unroll
    for (int i = 0; i < TALL; ++i) load_matrices(left[step % 2][i], codes + 16 * i * BLOCK_K);
#pragma unroll
    for (int j = 0; j < WIDE / 2; ++j) load_matrices(right[step % 2][j], weights + 16 * j * BLOCK_K);
  };

  wait_for_pieces<STAGES - 2>();
  __syncthreads();
  fetch(0, 0);
  int read = 0, written = STAGES - 1;
#pragma unroll 1
  for (int k = 0; k < loader.K; k += BLOCK_K) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) {
        end_pieces();
        wait_for_pieces<STAGES - 2>();
        __syncthreads();
        written = read, read = read == STAGES - 1 ? 0 : read + 1;
      }
      fetch(read, (step + 1) % STEPS);
      if (step < STEPS - 1) {
        loader.load(written, k + (STAGES - 1) * BLOCK_K, LOADS * step / (STEPS - 1), LOADS * (step + 1) / (STEPS - 1));
      }
#pragma unroll
      for (int product = 0; product < TALL * WIDE; ++product) {
        // Back and forth, so that neighbours share an operand.
        const int j = product / TALL, i = j % 2 ? TALL - 1 - product % TALL : product % TALL;
        const u32 *x = left[step % 2][i], *y = right[step % 2][j / 2] + j % 2 * 2;
        multiply(sums[i][j], x[0], x[1], x[2], x[3], y[0], y[1]);
      }
    }
  }
  wait_for_pieces<0>();
}

// Into the first slice's sums.
DEVICE void add_slices(int (&sums)[TALL][WIDE][4], Shared& shared, int slice) {
  const int thread = threadIdx.x % (32 * PARTS);
  __syncthreads();
  if (slice > 0) {
#pragma unroll
    for (int i = 0; i < TALL * WIDE; ++i) {
      const int* own = sums[i / WIDE][i % WIDE];
      shared.sums[slice - 1][i][thread] = {own[0], own[1], own[2], own[3]};
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int other = 0; slice == 0 && other < SLICES - 1; ++other) {
#pragma unroll
    for (int i = 0; i < TALL * WIDE; ++i) {
      int* own = sums[i / WIDE][i % WIDE];
      const int4 more = shared.sums[other][i][thread];
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
}

template <typename T>
DEVICE void finish_run(T (&values)[8], const float (&results)[8]) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    if constexpr (sizeof(T) == 2) {
      u32& pair = *(u32*)&values[i];
      pair = HAS_ADDEND ? T::add(T::pack(results[i], results[i + 1]), pair) : T::pack(results[i], results[i + 1]);
    } else {
      values[i] = finish(results[i], values[i]), values[i + 1] = finish(results[i + 1], values[i + 1]);
    }
  }
}

// A thread's results lie in every eighth row from `row` on, and in every fourth run from `column` on.
struct Writer {
  static constexpr bool ADDS_RUNS = HAS_ADDEND && WHOLE_RUNS;
  const Arguments& a;
  const int row, column, width = GATED ? a.N / 2 : a.N;
  float row_scales[2 * TALL];
  Run runs[2 * TALL][RUNS];

  DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * TALL; ++i) {
      const i64 own_row = min(row + 8 * i, (int)a.M - 1);
      row_scales[i] = __ldcg(a.scales + own_row * a.scale_stride);
#pragma unroll
      for (int run = 0; run < RUNS * (ADDS_RUNS && sizeof(Out) == 2); ++run) {
        *(uint4*)&runs[i][run] = __ldcg((const uint4*)(a.addend + own_row * width + min(column + 32 * run, width - 8)));
      }
    }
  }

  DEVICE void write(const int (&sums)[TALL][WIDE][4], const float2* scales_and_biases) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      float2 factors[1 + GATED][8];
#pragma unroll
      for (int j = 0; j < 8 + 8 * GATED; ++j) factors[j / 8][j % 8] = scales_and_biases[32 * (run + j / 8) + j % 8];
#pragma unroll
      for (int i = 0; i < 2 * TALL; ++i) {
        auto scaled = [&](int half, int j) {
          const int sum = sums[i / 2][4 * (run + half) + j / 2][i % 2 * 2 + j % 2];
          const float result = (float)sum * factors[half][j].x * row_scales[i];
          return HAS_BIAS ? result + factors[half][j].y : result;
        };
        float results[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          results[j] = GATED ? activate<GATE, ROUGH>(scaled(0, j)) * scaled(GATED, j) : scaled(0, j);
        }
        if (row + 8 * i < (int)a.M) store(runs[i][run], results, row + 8 * i, column + 32 * run);
      }
    }
  }

  DEVICE void store(Run& run, const float (&results)[8], i64 at_row, int at_column) {
    const i64 offset = at_row * width + at_column;
    if (WHOLE_RUNS && at_column < width) {
      if (ADDS_RUNS && sizeof(Out) != 2) run = *(const Run*)(a.addend + offset);
      finish_run(run.values, results);
      *(Run*)(a.out + offset) = run;
    }
#pragma unroll
    for (int j = 0; j < 8 * !WHOLE_RUNS; ++j) {
      if (at_column + j < width) a.out[offset + j] = finish(results[j], HAS_ADDEND ? a.addend[offset + j] : Out());
    }
  }
};

// All blocks end their tiles together, and would then all wait for memory.
DEVICE void prefetch_addend(const Arguments& a, int tile_row, int tile_column) {
  constexpr int IN_LINE = 128 / sizeof(Out), LINES = BLOCK_N < IN_LINE ? 1 : BLOCK_N / IN_LINE;
  for (int i = threadIdx.x; i < BLOCK_M * LINES; i += THREADS) {
    const i64 row = tile_row + i / LINES, column = tile_column + i % LINES * IN_LINE;
    if (row < a.M && column < a.N) prefetch_line(a.addend + row * a.N + column);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void mma_gemm(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *(Shared*)memory;
  // Tiles run down bands, so those in flight share operands in L2.
  constexpr int BAND = 2048 / BLOCK_M;
  const int in_band = BAND * ceil_div(a.N, BLOCK_N), first = blockIdx.x / in_band * BAND, inside = blockIdx.x % in_band;
  const int height = min(ceil_div(a.M, BLOCK_M) - first, BAND);
  const int tile_row = (first + inside % height) * BLOCK_M, tile_column = inside / height * BLOCK_N;
  const int lane = threadIdx.x % 32, part = threadIdx.x / 32 % PARTS, slice = threadIdx.x / 32 / PARTS;
  const int row = part / ACROSS * WARP_M, column = part % ACROSS * WARP_N;

  // As in the streaming GEMM, the first weights are on their way before the kernel ahead has ended.
  const Loader loader(a, tile_row, tile_column, address(shared.stages));
  for (int stage = 0; OVERLAP && stage < STAGES - 1; ++stage) loader.load(stage, stage * BLOCK_K, CODE_LOADS, LOADS);
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int stage = 0; stage < STAGES - 1; ++stage) {
    loader.load(stage, stage * BLOCK_K, 0, OVERLAP ? CODE_LOADS : LOADS);
    end_pieces();
  }

  Writer writer{a, tile_row + row + lane / 4, (tile_column + column) / (1 + GATED) + lane % 4 * 8};
  constexpr bool HAS_SPARE_REGISTERS = TALL * WIDE <= 16;
  if (HAS_SPARE_REGISTERS && slice == 0) writer.fetch();
  for (int i = threadIdx.x; i < BLOCK_N; i += THREADS) {
    shared.scales_and_biases[i] = Source<32>(a, tile_column + i).scale_and_bias(a);
  }

  if (!HAS_SPARE_REGISTERS && HAS_ADDEND) prefetch_addend(a, tile_row, tile_column);

  int sums[TALL][WIDE][4] = {};
  multiply_tile(sums, loader, row, column, slice);
  if (!HAS_SPARE_REGISTERS && slice == 0) writer.fetch();
  if (SLICES > 1) add_slices(sums, shared, slice);
  if (slice == 0) writer.write(sums, shared.scales_and_biases + column + lane % 4 * 8);
}
