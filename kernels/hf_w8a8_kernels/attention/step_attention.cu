// Attention of one fresh token to a short float cache, where latency counts: norms, RoPE, the cache write and the join
// of the splits, in one launch.
//
// A cluster of blocks has one KV head, and its warps take tiles of 16 tokens in turn. In a captured step, each holds its
// first tile in registers before the projection has ended. The warps' results meet in their block, and then the blocks'
// in each other's shared memory. That memory is small, so that the GEMMs before and after fit beside it.

constexpr int THREADS = 32 * WARPS, TURN = 16 * WARPS * CLUSTER, ITEMS = GROUP * SIZE / 4;
constexpr int AHEAD = 2;  // turns whose tiles are drawn into L2
constexpr int KEY = GROUP, VALUE = GROUP + 1;  // the rows after the queries
constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -3e38f;

// A `CacheRef` and a `MaskRef`. The rest of it is also how a row of the `table` begins.
struct Cache {
  const i64* table;
  struct Row {
    i64 keys, values, scales, key_affine, capacity, slot, mask, mask_stride;
  } row;
};

struct Token {
  const T* qkv;
  i64 stride;
  const Angle *cos, *sin;
  i64 angle_rows;
  const T *query_gains, *key_gains;
  float eps;
};

struct Options {
  T* out;
  const Sink* sinks;
  i64 window, is_steady;
  float scaling, softcap;
};

// Of some tokens: the largest score in base 2, the sum of the weights, and four channels of the weighted values.
struct Partial {
  float2 weight;
  float4 total;
};

struct Shared {
  float4 of_warps[WARPS][GROUP][SIZE / 4 + 1], of_blocks[CLUSTER][ITEMS / CLUSTER];
  float2 weights_of_warps[WARPS][GROUP], weights_of_blocks[CLUSTER][ITEMS / CLUSTER];
  uint4 rows[GROUP + 2][SIZE / 8];
  u64 arrivals;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

template <int COUNT, typename Source>
DEVICE Partial joined(Source source, float sink = minus_infinity()) {
  float largest = fmaxf(sink, LOWEST);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) largest = fmaxf(largest, source(i).weight.x);
  Partial all = {{largest, fast_exp2(sink - largest)}};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const auto [weight, total] = source(i);
    const float share = fast_exp2(weight.x - largest);
    all.weight.y = fmaf(share, weight.y, all.weight.y);
    all.total = {fmaf(share, total.x, all.total.x), fmaf(share, total.y, all.total.y), fmaf(share, total.z, all.total.z),
                 fmaf(share, total.w, all.total.w)};
  }
  return all;
}

// Makes a KV head's rows from the projection. A warp takes a row, and a lane some pairs of channels that rotate together.
struct Rotator {
  static constexpr int OWN = SIZE / 32, ROUNDS = (GROUP + 2 + WARPS - 1) / WARPS;
  const Token& token;
  T query_gains[OWN], key_gains[OWN];

  static DEVICE int pair_of(int i) { return threadIdx.x % 32 + i / 2 * 32; }
  static DEVICE bool rotates(int i) { return 2 * pair_of(i) < ANGLES; }
  static DEVICE int channel_of(int i) {
    const int pair = pair_of(i);
    return rotates(i) ? (pair / APART * 2 + i % 2) * APART + pair % APART : 2 * pair + i % 2;
  }

  // See `HeadLayout`.
  static DEVICE int stored_head(int kv_head, int row) {
    if (INTERLEAVED) return kv_head * (GROUP + 2) + row;
    if (row < GROUP) return (kv_head * GROUP + row) * (1 + GATED);
    return KV_HEADS * (GROUP * (1 + GATED) + row - GROUP) + kv_head;
  }

  DEVICE void fetch_gains() {
#pragma unroll
    for (int i = 0; i < OWN * HAS_NORM; ++i) {
      query_gains[i] = token.query_gains[channel_of(i)], key_gains[i] = token.key_gains[channel_of(i)];
    }
  }

  DEVICE void make_rows(int batch, int kv_head, T* rows) {
    T given[ROUNDS][OWN];
    Angle cosines[OWN], sines[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const i64 angle = batch * token.angle_rows * ANGLE_STRIDE + (COMPACT ? pair_of(i) : channel_of(i));
      if (rotates(i)) cosines[i] = token.cos[angle], sines[i] = token.sin[angle];
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const int row = min(round * WARPS + (int)threadIdx.x / 32, VALUE);
        given[round][i] = token.qkv[batch * token.stride + stored_head(kv_head, row) * SIZE + channel_of(i)];
      }
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int row = round * WARPS + threadIdx.x / 32;
      float own[OWN], squares = 0.0f;
#pragma unroll
      for (int i = 0; i < OWN; ++i) own[i] = given[round][i], squares = fmaf(own[i], own[i], squares);
      const float factor = HAS_NORM ? fast_rsqrt(sum_over_warp(squares) / SIZE + token.eps) : 1.0f;
#pragma unroll
      for (int i = 0; i < OWN * HAS_NORM; ++i) {
        own[i] = own[i] * factor * (PLUS_ONE + (row == KEY ? (float)key_gains[i] : (float)query_gains[i]));
      }
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        const float partner = i % 2 ? own[i - 1] : -own[i + 1];
        const float result = rotates(i) ? fmaf(own[i], cosines[i], partner * sines[i]) : own[i];
        const T rounded = row == VALUE ? given[round][i] : T{(unsigned short)T::pack(result, 0.0f)};
        if (row <= VALUE) rows[row * SIZE + channel_of(i)] = rounded;
      }
    }
  }
};

// A warp's 16 tokens, as its products take them. The order of the channels is free, so each load is 16 bytes.
struct Tile {
  uint4 *key_rows, *value_rows;
  const unsigned char* mask;
  int newest;
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  uint4 keys[2][SIZE / 32], values[4][SIZE / 64];
  u32 is_shown = 1;

  // The tokens of a lane's scores and values.
  DEVICE int token_of(int i) const { return 2 * member + i % 2 + i / 2 * 8; }

  // What it reads from the `newest` slot is replaced by `take_fresh`.
  DEVICE uint4 piece(const uint4* rows, int slot, int place) const {
    return __ldcg(rows + (i64)min(slot, newest) * (SIZE / 8) + place);
  }

  DEVICE void fetch_keys(int first) {
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) keys[i % 2][i / 2] = piece(key_rows + member, first + group + i % 2 * 8, i / 2 * 4);
    if (mask) is_shown = __ldcg(mask + min(first + (int)threadIdx.x % 16, newest));
  }

  DEVICE void fetch_values(int first) {
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) values[i % 4][i / 4] = piece(value_rows + group, first + token_of(i % 4), i / 4 * 8);
  }

  DEVICE void prefetch(int first) const {
    if (first >= newest || threadIdx.x % 32) return;
    const int bytes = min(newest - first, 16) * SIZE * sizeof(T);
    prefetch_run(key_rows + (i64)first * (SIZE / 8), bytes), prefetch_run(value_rows + (i64)first * (SIZE / 8), bytes);
  }

  DEVICE void take_fresh(int place, const uint4* key, const uint4* value) {
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      if (group + i % 2 * 8 >= place) keys[i % 2][i / 2] = key[i / 2 * 4 + member];
      if (token_of(i % 4) >= place) values[i % 4][i / 4] = value[i / 4 * 8 + group];
    }
  }

  // Of the query head `group`. The upper rows of a product have half of its channels, and the lower rows the others.
  DEVICE void score(const uint4 (&query)[SIZE / 32], float (&scores)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4 upper = {}, lower = {};
#pragma unroll
      for (int i = 0; i < SIZE / 32; ++i) {
        upper = T::multiply(query[i], keys[half][i].x, keys[half][i].y, upper);
        lower = T::multiply(query[i], keys[half][i].z, keys[half][i].w, lower);
      }
      scores[2 * half] = upper.x + lower.z, scores[2 * half + 1] = upper.y + lower.w;
    }
  }

  // This product is transposed. Each of the `totals` has two channels of the heads 2 * member and the next.
  DEVICE void add_values(const float (&weights)[4], float4 (&totals)[SIZE / 16]) const {
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      auto word = [&](int token) { return ((const u32*)values[token])[i]; };
      const uint4 left = {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                          __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
      totals[i] = T::multiply(left, T::pack(weights[0], weights[1]), T::pack(weights[2], weights[3]), totals[i]);
    }
  }
};

DEVICE float in_base_2(float score, const Options& options) {
  const float scaled = score * options.scaling, cap = options.softcap;
  if (!IS_CAPPED) return scaled * LOG2_E;
  return (cap - 2 * cap * fast_reciprocal(1 + fast_exp2(2 * LOG2_E * scaled * fast_reciprocal(cap)))) * LOG2_E;
}

// Leaves the warp's partials in shared memory. The tile at `first` has been fetched.
DEVICE void attend(Tile& tile, int first, const Options& options, Shared& shared) {
  const int group = tile.group, member = tile.member, warp = threadIdx.x / 32;
  uint4 query[SIZE / 32];
#pragma unroll
  for (int i = 0; i < SIZE / 32; ++i) {
    const uint4 piece = shared.rows[min(group, GROUP - 1)][4 * i + member];
    query[i] = {piece.x, piece.z, piece.y, piece.w};
  }
  float largest = LOWEST, weight_sum = 0.0f;
  float4 totals[SIZE / 16] = {};
  for (; first <= tile.newest; first += TURN) {
    if (tile.newest < first + 16) tile.take_fresh(tile.newest - first, shared.rows[KEY], shared.rows[VALUE]);
    float scores[4], before = largest;
    tile.score(query, scores);
    const u32 shown = __ballot_sync(~0u, tile.is_shown && first + (int)threadIdx.x % 16 <= tile.newest);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = shown >> tile.token_of(i) & 1 ? in_base_2(scores[i], options) : minus_infinity();
      largest = fmaxf(largest, scores[i]);
    }
    const bool has_more = first + TURN <= tile.newest;
    if (has_more) tile.fetch_keys(first + TURN);
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const float kept = fast_exp2(before - largest);
    const float even = __shfl_sync(~0u, kept, 8 * member), odd = __shfl_sync(~0u, kept, 8 * member + 4);
    weight_sum *= kept;
#pragma unroll
    for (int i = 0; i < 4; ++i) weight_sum += scores[i] = fast_exp2(scores[i] - largest);
#pragma unroll
    for (float4& total : totals) total = {total.x * even, total.y * odd, total.z * even, total.w * odd};
    tile.add_values(scores, totals);
    if (has_more) tile.fetch_values(first + TURN), tile.prefetch(first + (AHEAD + 1) * TURN);
  }
  weight_sum += __shfl_xor_sync(~0u, weight_sum, 1);
  weight_sum += __shfl_xor_sync(~0u, weight_sum, 2);
  if (group < GROUP && member == 0) shared.weights_of_warps[warp][group] = {largest, weight_sum};
#pragma unroll
  for (int i = 0; i < SIZE / 16; i += 2) {
    const float4 low = totals[i], high = totals[i + 1];
    const int place = i / 4 * 16 + 2 * group + i / 2 % 2;
    if (2 * member < GROUP) shared.of_warps[warp][2 * member][place] = {low.x, low.z, high.x, high.z};
    if (2 * member + 1 < GROUP) shared.of_warps[warp][2 * member + 1][place] = {low.y, low.w, high.y, high.w};
  }
}

// Each block gets a run of the items, which are four channels of a query head, from all blocks.
DEVICE void join(int head, int rank, const Options& options, Shared& shared) {
  constexpr int RUN = ITEMS / CLUSTER;
  const u32 arrivals = address(&shared.arrivals);
#pragma unroll
  for (u32 round = 0, item = threadIdx.x; round * THREADS < ITEMS && item < ITEMS; ++round, item += THREADS) {
    const u32 query = item / (SIZE / 4), place = item % (SIZE / 4);
    const Partial own = joined<WARPS>([&](int warp) {
      return Partial{shared.weights_of_warps[warp][query], shared.of_warps[warp][query][place]};
    });
    send_to_block(item / RUN, address(&shared.of_blocks[rank][item % RUN]), own.total, arrivals);
    send_to_block(item / RUN, address(&shared.weights_of_blocks[rank][item % RUN]), own.weight, arrivals);
  }
  if (threadIdx.x >= RUN) return;
  const int item = rank * RUN + threadIdx.x, query = head % KV_HEADS * GROUP + item / (SIZE / 4);
  const float sink = HAS_SINKS ? options.sinks[query] * LOG2_E : minus_infinity();
  wait(arrivals, 0);
  const auto [weight, total] = joined<CLUSTER>([&](int block) {
    return Partial{shared.weights_of_blocks[block][threadIdx.x], shared.of_blocks[block][threadIdx.x]};
  }, sink);
  const float scale = weight.y == 0.0f ? 0.0f : fast_reciprocal(weight.y);
  ((uint2*)options.out)[head * ITEMS + item] = {T::pack(total.x * scale, total.y * scale),
                                                T::pack(total.z * scale, total.w * scale)};
}

extern "C" __global__ __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1) void step_attention(
    const __grid_constant__ Cache cache, const __grid_constant__ Token token, const __grid_constant__ Options options) {
  static_assert(ITEMS % CLUSTER == 0 && ITEMS / CLUSTER <= THREADS);
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *(Shared*)memory;
  const int head = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, batch = head / KV_HEADS;
  // Outside a captured step, the kernel before may have written the cache.
  if (!options.is_steady) wait_for_previous_kernel();
  let_next_kernel_start();
  const Cache::Row row = cache.table ? *(const Cache::Row*)cache.table : cache.row;
  if (threadIdx.x == 0) {
    init_barrier(address(&shared.arrivals), 1);
    arrive_expecting(address(&shared.arrivals), ITEMS * (sizeof(float4) + sizeof(float2)));
    publish_barriers();
  }

  const i64 start = head * row.capacity * (SIZE / 8);
  const auto mask = row.mask ? (const unsigned char*)row.mask + batch * row.mask_stride : nullptr;
  const int newest = row.slot, oldest = max(newest - (int)options.window + 1, 0);
  Tile tile{(uint4*)row.keys + start, (uint4*)row.values + start, mask, newest};
  const int first = oldest + 16 * (threadIdx.x / 32 * CLUSTER + rank);
  if (first <= newest) tile.fetch_keys(first), tile.fetch_values(first);
  for (int turn = 1; turn <= AHEAD; ++turn) tile.prefetch(first + turn * TURN);
  Rotator rotator{token};
  rotator.fetch_gains();
  sync_cluster();

  wait_for_previous_kernel();
  rotator.make_rows(batch, head % KV_HEADS, (T*)shared.rows);
  __syncthreads();
  attend(tile, first, options, shared);
  if (const int place = THREADS - 1 - threadIdx.x; rank == CLUSTER - 1 && place < SIZE / 8) {
    tile.key_rows[(i64)newest * (SIZE / 8) + place] = shared.rows[KEY][place];
    tile.value_rows[(i64)newest * (SIZE / 8) + place] = shared.rows[VALUE][place];
  }
  __syncthreads();
  join(head, rank, options, shared);
}
