/* `matmul` of reference.py for up to three layers, with a residual, and with the same results.
 *
 * The lanes of a vector hold tokens, and weights are broadcast from where they lie. So only the codes are packed, and
 * the model needs no second copy of its weights. Without VNNI both are widened, since products of bytes would saturate.
 */
enum {
    GROUP = HAS_VNNI ? 4 : 2,                  /* the values of a row in one lane, and so in one step */
    TILE_N = HAS_AMX ? 2 * LANES : 6,          /* the weight rows whose sums stay in registers */
    PANEL_N = HAS_AMX ? 64 : 48,               /* the weight rows in one unit of work */
    RUN = (24 << 10) / 4 / TILE_M,             /* steps whose codes stay in L1 while a panel passes */
    CHUNK_BYTES = (HAS_AMX ? 768 : 256) << 10, /* the packed codes in one unit of work stay in L2 */
    FEW_ROWS = HAS_VNNI ? 2 : LANES / 2,       /* up to here lanes of tokens would be too empty */
    DOT_N = 4,
};

/* Up to PANEL_N rows of a part's weight. */
typedef struct {
    const Part *part;
    ptrdiff_t first, columns;
} Panel;

KERNEL Panel panel_at(const Product *p, ptrdiff_t index) {
    const Part *part = p->parts;
    for (; index >= PIECES(part->N, PANEL_N); part++)
        index -= PIECES(part->N, PANEL_N);
    return (Panel){part, index * PANEL_N, MIN(PANEL_N, part->N - index * PANEL_N)};
}

INLINE ptrdiff_t place_of(const Product *p, Panel panel, ptrdiff_t m) {
    return m * p->N + panel.part->first_column + panel.first;
}

/* What the epilogue will touch. The processor would not foresee such short pieces. */
INLINE void fetch_row(const Product *p, Panel panel, ptrdiff_t m) {
    UNROLLED for (int j = 0; j < PANEL_N; j += 16) {
        __builtin_prefetch(p->out + place_of(p, panel, m) + j, 0, 2);
        if (p->addend)
            __builtin_prefetch(p->addend + place_of(p, panel, m) + j, 0, 2);
    }
}

/* The epilogue for one token, each step rounded in the definition's order. */
INLINE void write_row(const Product *p, Panel panel, ptrdiff_t m, const int32_t *restrict totals, const int columns) {
    const ptrdiff_t at = place_of(p, panel, m);
    const float *weight_scale = panel.part->weight_scale + panel.first, *bias = panel.part->bias, *addend = p->addend;
    const float scale = p->scales[m];
    float *restrict out = p->out + at;
    int j = 0;
#define FINISH(type, as_floats)                                        \
    type value = as_floats * *(const type *)(weight_scale + j) * scale; \
    if (bias)                                                          \
        value += *(const type *)(bias + panel.first + j);              \
    if (addend)                                                        \
        value += *(const type *)(addend + at + j);                     \
    *(type *)(out + j) = value;
    for (; j + LANES <= columns; j += LANES) {
        FINISH(Floats, __builtin_convertvector(*(const Ints *)(totals + j), Floats))
    }
    for (; j < columns; j++) {
        FINISH(float, (float)totals[j])
    }
#undef FINISH
}

/* `tokens` x DOT_N totals, with lanes along K. Decoding waits for memory, and short rows defeat the prefetcher. */
INLINE void add_dots(const int8_t *codes, const int8_t *const *weight, ptrdiff_t K, const int tokens, int32_t *totals) {
    Sums sums[2][DOT_N] = {0};
    ptrdiff_t k = 0;
    for (; k + 2 * LANES <= K; k += 2 * LANES) {
        UNROLLED for (int line = 0; line < LANES / 8; line++)
            __builtin_prefetch(weight[0] + DOT_N * (K + k) + 64 * line);
        UNROLLED for (int j = 0; j < DOT_N; j++)
            UNROLLED for (int i = 0; i < tokens; i++)
                sums[i][j] = add_pairs(sums[i][j], widened(codes + i * K + k), widened(weight[j] + k));
    }
    UNROLLED for (int i = 0; i < tokens; i++)
        UNROLLED for (int j = 0; j < DOT_N; j++) {
            int32_t total = sum_of(sums[i][j]);
            for (ptrdiff_t rest = k; rest < K; rest++)
                total += codes[i * K + rest] * weight[j][rest];
            totals[i * PANEL_N + j] = total;
        }
}

KERNEL void multiply_few(const Product *p, Panel panel) {
    int32_t totals[FEW_ROWS][PANEL_N];
    for (int first = 0; first < panel.columns; first += DOT_N) {
        const int8_t *weight[DOT_N];
        for (int j = 0; j < DOT_N; j++) /* columns past N repeat the last one, and are not stored */
            weight[j] = panel.part->weight + (panel.first + MIN(first + j, panel.columns - 1)) * p->K;
        for (int m = 0; m < p->M; m += 2)
            if (m + 1 < p->M)
                add_dots(p->codes + m * p->K, weight, p->K, 2, totals[m] + first);
            else
                add_dots(p->codes + m * p->K, weight, p->K, 1, totals[m] + first);
    }
    for (int m = 0; m < p->M; m++)
        write_row(p, panel, m, totals[m], panel.columns);
}

/* LANES steps of a row, of which `left` values exist. */
INLINE Sums load_groups(const int8_t *values, ptrdiff_t left) {
    int8_t padded[LANES * GROUP];
    if (left < LANES * GROUP)
        values = memcpy(memset(padded, 0, sizeof padded), values, left);
    return HAS_VNNI ? *(const Sums *)values : widened(values);
}

/* To [tile][step][vector][token]. VNNI takes one side unsigned, so without AMX it gets each code plus 128. */
KERNEL void pack_codes(const Product *p, ptrdiff_t first_m, ptrdiff_t tokens, ptrdiff_t padded_steps, Sums *packed) {
    for (ptrdiff_t vector = 0; vector * LANES < tokens; vector++) {
        Sums *target = packed + vector / TILE_VECTORS * padded_steps * TILE_VECTORS + vector % TILE_VECTORS;
        for (ptrdiff_t k = 0; k < p->K; k += LANES * GROUP) {
            Sums rows[LANES];
            for (int i = 0; i < LANES; i++)
                rows[i] = load_groups(p->codes + (first_m + MIN(vector * LANES + i, tokens - 1)) * p->K + k, p->K - k);
            transpose(rows);
            UNROLLED for (int i = 0; i < LANES; i++)
                target[(k / GROUP + i) * TILE_VECTORS] = rows[i] ^ (HAS_VNNI && !HAS_AMX ? 0x80808080 : 0);
        }
    }
}

KERNEL void write_tile(const Product *p, Panel panel, ptrdiff_t first_m, int tokens, Sums totals[][TILE_VECTORS]) {
    for (int vector = 0; vector * LANES < tokens; vector++) {
        Sums by_token[LANES][PANEL_N / LANES] __attribute__((aligned(64)));
        for (int block = 0; block * LANES < panel.columns; block++) {
            Sums rows[LANES];
            UNROLLED for (int j = 0; j < LANES; j++) rows[j] = totals[block * LANES + j][vector];
            transpose(rows);
            UNROLLED for (int i = 0; i < LANES; i++) by_token[i][block] = rows[i];
        }
        for (int i = 0; i < MIN(LANES, tokens - vector * LANES); i++)
            write_row(p, panel, first_m + vector * LANES + i, (const int32_t *)by_token[i], panel.columns);
    }
}

#if HAS_AMX
#include "tile_in_amx.h"
#else
#include "tile_in_vectors.h"
#endif

KERNEL int multiply_many(const Product *p, ptrdiff_t panels) {
    const ptrdiff_t padded_steps = PIECES(p->K, LANES * GROUP) * LANES, tiles = PIECES(p->M, TILE_M);
    const ptrdiff_t chunks = PIECES(tiles, MAX(CHUNK_BYTES / (4 * TILE_M * padded_steps + 1), 1));
    const ptrdiff_t chunk_m = PIECES(tiles, chunks) * TILE_M;
    Sums *packed = scratch_of(4 * (chunk_m * padded_steps + PANEL_N * (padded_steps + LANES)));
    ptrdiff_t held = -1; /* each thread packs the codes that it needs, so none waits for another */
#pragma omp for schedule(guided) nowait
    for (ptrdiff_t unit = 0; unit < PIECES(p->M, chunk_m) * panels; unit++) {
        const ptrdiff_t first_m = unit / panels * chunk_m, tokens = MIN(chunk_m, p->M - first_m);
        if (!packed)
            continue;
        if (held != first_m)
            pack_codes(p, held = first_m, tokens, padded_steps, packed);
        multiply_packed(p, panel_at(p, unit % panels), first_m, tokens, packed, padded_steps,
                        packed + chunk_m / LANES * padded_steps);
    }
    const int had_memory = packed != NULL;
    free(packed);
    return had_memory;
}

KERNEL int matmul(const Product *p) {
    ptrdiff_t panels = 0;
    for (int i = 0; i < p->count; i++)
        panels += PIECES(p->parts[i].N, PANEL_N);
    if (p->M > FEW_ROWS)
        return multiply_many(p, panels);
#pragma omp for nowait
    for (ptrdiff_t index = 0; index < panels; index++)
        multiply_few(p, panel_at(p, index));
    return 1;
}
