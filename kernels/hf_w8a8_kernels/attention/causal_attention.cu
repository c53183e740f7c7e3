// A prompt's causal attention on Hopper, for heads of SIZE 64 or 128 in a 16-bit type `T`.
//
// One block stays on each multiprocessor, and takes 128 queries of one head at a time. One warp loads by TMA. Two
// groups of four have 64 queries each, and take turns on the tensor cores: while one multiplies, the other weighs.

constexpr int TOKENS = 128, BOX = TOKENS * 128, BOXES = SIZE / 64, STAGES = 2;

struct Arguments {
  i64 tokens, heads, group, sequences, tiles, past;  // `sequences` counts each head; `past` tiles of keys come first
  double scaling;
};

template <int LENGTH>
struct Barriers {
  u64 filled[LENGTH], drained[LENGTH];
};

struct Shared {
  char queries[1][BOXES * BOX], keys[STAGES][BOXES * BOX], values[STAGES][BOXES * BOX], out[8][BOXES][16 * 128];
  Barriers<1> of_queries;
  Barriers<STAGES> of_keys, of_values;
};

// One thread's place in a ring of tiles.
template <int LENGTH>
struct Ring {
  char (&tiles)[LENGTH][BOXES * BOX];
  Barriers<LENGTH>& barriers;
  Pipeline<LENGTH> pipeline;

  DEVICE void init() {
    for (int i = 0; i < LENGTH; ++i) {
      init_barrier(address(&barriers.filled[i]), 1);
      init_barrier(address(&barriers.drained[i]), 8);
    }
  }

  DEVICE void fill(const TensorMap* map, int tile, int head, int batch) {
    const u32 filled = address(&barriers.filled[pipeline.index]);
    wait(address(&barriers.drained[pipeline.index]), pipeline.phase ^ 1);
    arrive_expecting(filled, BOXES * BOX);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      load_box_of_head(address(tiles[pipeline.index]) + box * BOX, map, batch, head, tile * TOKENS, 64 * box, filled);
    }
    pipeline.advance();
  }

  DEVICE u32 take() {
    wait(address(&barriers.filled[pipeline.index]), pipeline.phase);
    return address(tiles[pipeline.index]);
  }

  DEVICE void release() {
    if (threadIdx.x % 32 == 0) arrive(address(&barriers.drained[pipeline.index]));
    pipeline.advance();
  }
};

// The tiles with the most keys come first, and are dealt out back and forth.
template <typename Job>
DEVICE void work_through(const Arguments& a, Job job) {
  const int last = ceil_div(a.tokens, TOKENS) - 1, sequences = a.sequences, heads = a.heads;
  for (int round = 0;; ++round) {
    const int item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item >= sequences * (int)a.tiles) return;
    job(last - item / sequences, item % heads, item % sequences / heads);
  }
}

// A lane has two rows, 8 apart, and two of every 8 columns.
struct Softmax {
  float factor, largest[2] = {-3e38f, -3e38f}, sums[2] = {}, fade[2];
  bool fades;

  // Scores to weights. They may reach 256 before the reference moves, which spares most steps the fading.
  DEVICE void weigh(float (&scores)[64]) {
    float top[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < 64; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
    fades = __any_sync(~0u, fmaxf(fmaf(top[0], factor, -largest[0]), fmaf(top[1], factor, -largest[1])) > 8.0f);
    if (fades) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        top[row] = fmaxf(top[row], __shfl_xor_sync(~0u, top[row], 1));
        top[row] = fmaxf(fmaxf(top[row], __shfl_xor_sync(~0u, top[row], 2)) * factor, largest[row]);
        fade[row] = fast_exp2(largest[row] - top[row]);
        largest[row] = top[row], sums[row] *= fade[row];
      }
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) sums[i / 2 % 2] += scores[i] = fast_exp2(fmaf(scores[i], factor, -largest[i / 2 % 2]));
  }

  DEVICE float inverse_sum(int row) const {
    const float pair = sums[row] + __shfl_xor_sync(~0u, sums[row], 1);
    return 1.0f / (pair + __shfl_xor_sync(~0u, pair, 2));
  }
};

DEVICE void attend(Shared& shared, const Arguments& a, const TensorMap* out) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  Ring<1> queries{shared.queries, shared.of_queries};
  Ring<STAGES> keys{shared.keys, shared.of_keys}, values{shared.values, shared.of_values};
  auto take_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + group)); };
  auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group)); };
  if (group == 1) pass_turn();

  work_through(a, [&](int tile, int head, int batch) {
    float scores[64], total[SIZE / 2] = {};
    u32 weights[32];
    Softmax softmax{(float)a.scaling * 1.4426950408889634f};
    const u64 left = describe_matrix(queries.take() + group * BOX / 2);
    auto score = [&](u64 right) {
      forget(scores);
      begin_products();
#pragma unroll
      for (int i = 0; i < SIZE / 16; ++i) {
        const int offset = (i / 4 * BOX + i % 4 * 32) / 16;
        multiply(scores, left + offset, right + offset, i > 0);
      }
      end_products();
    };
    auto add_values = [&] {
      const u64 right = describe_matrix(values.take(), BOX);
      settle(total);
      begin_products();
#pragma unroll
      for (int i = 0; i < TOKENS / 16; ++i) multiply(total, weights + 4 * i, right + i * 128);
      end_products();
    };
    auto pack_weights = [&] {
#pragma unroll
      for (int i = 0; i < 32; ++i) weights[i] = T::pack(scores[2 * i], scores[2 * i + 1]);
    };

    // The keys run backwards, so the diagonal comes first.
    score(describe_matrix(keys.take()));
    wait_for_products<0>();
    settle(scores);
    keys.release();
    const int reach = 16 * warp + lane / 4 - lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i / 4 * 8 + i % 2 - i / 2 % 2 * 8 > reach) scores[i] = __uint_as_float(0xFF800000);
    }
    softmax.weigh(scores);
    pack_weights();

#pragma unroll 1
    for (int step = 0; step < tile + (int)a.past; ++step) {
      const u64 right = describe_matrix(keys.take());
      take_turn();
      score(right);
      add_values();
      pass_turn();
      wait_for_products<1>();
      settle(scores);
      keys.release();
      softmax.weigh(scores);
      settle(scores);
      wait_for_products<0>();
      settle(total);
      values.release();
      pack_weights();
      if (softmax.fades) {
#pragma unroll
        for (int i = 0; i < SIZE / 2; ++i) total[i] *= softmax.fade[i / 2 % 2];
      }
    }
    queries.release();
    add_values();
    const float inverse[2] = {softmax.inverse_sum(0), softmax.inverse_sum(1)};
    wait_for_products<0>();
    settle(total);
    values.release();

    if (lane == 0) wait_for_stores<0>();
    __syncwarp();
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      stage_rows(shared.out[warp][box], [&](int run, int row) {
        const float* pair = total + 32 * box + 4 * run + 2 * row;
        return T::pack(pair[0] * inverse[row], pair[1] * inverse[row]);
      });
    }
    show_writes_to_tma();
    __syncwarp();
    const int first = tile * TOKENS + 16 * warp;
    for (int box = 0; box < BOXES && lane == 0 && first < (int)a.tokens; ++box) {
      store_box_of_head(address(shared.out[warp][box]), out, batch, head, first, 64 * box);
    }
  });
  if (lane == 0) wait_for_stores<0>();
  if (group == 0) take_turn();
}

extern "C" __global__ __launch_bounds__(384, 1) void causal_attention(
    const __grid_constant__ TensorMap all_queries, const __grid_constant__ TensorMap all_keys,
    const __grid_constant__ TensorMap all_values, const __grid_constant__ TensorMap out,
    const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  Ring<1> queries{shared.queries, shared.of_queries};
  Ring<STAGES> keys{shared.keys, shared.of_keys}, values{shared.values, shared.of_values};
  if (threadIdx.x == 0) queries.init(), keys.init(), values.init(), publish_barriers();
  __syncthreads();
  wait_for_previous_kernel();

  if (threadIdx.x < 256) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    attend(shared, a, &out);
    return;
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  if (threadIdx.x > 256) return;
  work_through(a, [&](int tile, int head, int batch) {
    const int shared_head = head / (int)a.group;
    keys.fill(&all_keys, tile + (int)a.past, shared_head, batch);
    queries.fill(&all_queries, tile, head, batch);
#pragma unroll 1
    for (tile += (int)a.past; tile >= 0; --tile) {
      if (tile > 0) keys.fill(&all_keys, tile - 1, shared_head, batch);
      values.fill(&all_values, tile, shared_head, batch);
    }
  });
}
