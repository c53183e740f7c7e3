/* Flash attention in float32. The lanes of a vector hold queries, so the softmax needs no sum across lanes. */
#include <float.h>

enum { BLOCK_KEYS = 64, TILE_ROWS = 4 };

typedef Floats Lanes[TILE_VECTORS]; /* a value for each query of a tile */

typedef struct {
    ptrdiff_t batch, head, first, count;
    int vectors;
} Queries;

INLINE ptrdiff_t offset_in(const Heads *heads, ptrdiff_t batch, ptrdiff_t head, ptrdiff_t token) {
    return batch * heads->by_batch + head * heads->by_head + token * heads->by_token;
}

/* out[i] = out[i] * decay + the sum over k of left[i * by_row + k * by_step] * right[k]. No `decay` is one of 0. */
INLINE void add_products(const float *left, ptrdiff_t by_row, ptrdiff_t by_step, const Lanes *right, ptrdiff_t steps,
                         const Floats *decay, const int vectors, Lanes *out) {
    Lanes sums[TILE_ROWS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = decay ? out[i][v] * decay[v] : all(0);
    for (ptrdiff_t k = 0; k < steps; k++)
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[i][v] = times_plus(all(left[i * by_row + k * by_step]), right[k][v], sums[i][v]);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++) out[i][v] = sums[i][v];
}

KERNEL void multiply_rows(const float *left, ptrdiff_t rows, ptrdiff_t by_row, ptrdiff_t by_step, const Lanes *right,
                          ptrdiff_t steps, const Floats *decay, int vectors, Lanes *out) {
    UNROLLED for (int known = 1; known <= TILE_VECTORS; known++) /* each count gets code of its own */
        for (ptrdiff_t i = 0; i < (vectors == known ? rows : 0); i += TILE_ROWS)
            add_products(left + i * by_row, by_row, by_step, right, steps, decay, known, out + i);
}

/* `count` columns of the queries' rows, from `first` on. A mask's become 0 or minus infinity. */
INLINE void load_columns(const Heads *heads, const int is_mask, Queries q, ptrdiff_t first, ptrdiff_t count, Lanes *out) {
    for (int v = 0; v < q.vectors; v++)
        for (ptrdiff_t column = 0; column < count; column += LANES) {
            Sums rows[LANES];
            for (int i = 0; i < LANES; i++) { /* lanes past the last query repeat it */
                const ptrdiff_t query = q.first + MIN(v * LANES + i, q.count - 1);
                const ptrdiff_t at = offset_in(heads, q.batch, q.head, query) + first + column;
                const int8_t *bytes = (const int8_t *)heads->values + at;
                int8_t padded[LANES] = {0};
                if (is_mask && count - column < LANES)
                    bytes = memcpy(padded, bytes, count - column);
                rows[i] = (Sums)(is_mask ? where(load_bytes(bytes) == 0, all(-INFINITY), all(0))
                                         : load_some((const float *)heads->values + at, count - column));
            }
            transpose(rows);
            UNROLLED for (int i = 0; i < LANES; i++) out[column + i][v] = (Floats)rows[i];
        }
}

/* How many of the keys from `first` on reach to the last one that any query sees, and whether all see all those. */
KERNEL ptrdiff_t keys_seen(const Heads *mask, Queries q, ptrdiff_t first, ptrdiff_t count, int *sees_all) {
    int8_t by_any[BLOCK_KEYS] = {0}, by_all[BLOCK_KEYS];
    memset(by_all, 1, sizeof by_all);
    for (ptrdiff_t query = q.first; query < q.first + (mask->by_token ? q.count : 1); query++) {
        const int8_t *row = (const int8_t *)mask->values + offset_in(mask, q.batch, q.head, query) + first;
        for (ptrdiff_t k = 0; k < count; k++)
            by_any[k] |= row[k], by_all[k] &= row[k];
    }
    while (count && !by_any[count - 1])
        count--;
    *sees_all = !memchr(by_all, 0, count);
    return count;
}

/* Rows that lie a multiple of 4 KiB apart would push each other out of the cache. */
INLINE void copy_rows(const Heads *heads, ptrdiff_t at, ptrdiff_t count, ptrdiff_t size, Floats *copy) {
    for (ptrdiff_t row = 0; row < PIECES(count, TILE_ROWS) * TILE_ROWS; row++)
        for (ptrdiff_t k = 0; k < size; k += LANES)
            *copy++ = load_some((const float *)heads->values + at + MIN(row, count - 1) * heads->by_token + k, size - k);
}

INLINE void add_to_scores(Lanes *scores, const Lanes *added, ptrdiff_t count, int vectors) {
    for (ptrdiff_t k = 0; k < count; k++)
        for (int v = 0; v < vectors; v++)
            scores[k][v] += added[k][v];
}

/* One step of the running softmax turns the scores into weights. */
KERNEL void weigh(Lanes *scores, ptrdiff_t count, int vectors, Floats *largest, Floats *total, Floats *decay) {
    for (int v = 0; v < vectors; v++) {
        Floats most = largest[v], sum = {0};
        for (ptrdiff_t k = 0; k < count; k++)
            most = at_least(scores[k][v], most);
        for (ptrdiff_t k = 0; k < count; k++)
            sum += scores[k][v] = exp_of(scores[k][v] - most);
        decay[v] = exp_of(largest[v] - most);
        largest[v] = most, total[v] = times_plus(total[v], decay[v], sum);
    }
}

/* A query that sees no key gets zeros, as in SDPA. */
KERNEL void write_queries(const Attention *a, Queries q, const Lanes *sums, const Floats *total) {
    for (int v = 0; v < q.vectors; v++)
        for (ptrdiff_t k = 0; k < a->size; k += LANES) {
            const Floats inverse = where(total[v] == 0, all(0), 1 / total[v]);
            Sums rows[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) rows[i] = (Sums)(sums[k + i][v] * inverse);
            transpose(rows);
            for (ptrdiff_t i = 0; i < MIN(LANES, q.count - v * LANES); i++) {
                const ptrdiff_t token = q.batch * a->tokens + q.first + v * LANES + i;
                store_some(a->out + (token * a->heads + q.head) * a->size + k, (Floats)rows[i], a->size - k);
            }
        }
}

KERNEL void attend_tile(const Attention *a, Queries q, ptrdiff_t padded, Lanes *scratch) {
    Lanes *queries = scratch, *sums = queries + padded, *scores = sums + padded, *added = scores + BLOCK_KEYS;
    Floats *copy = added[BLOCK_KEYS], largest[TILE_VECTORS], total[TILE_VECTORS], decay[TILE_VECTORS], places;
    const ptrdiff_t kv_head = q.head / (a->heads / a->kv_heads), end = a->is_causal ? q.first + q.count : a->length;
    load_columns(&a->queries, 0, q, 0, a->size, queries);
    for (int i = 0; i < LANES; i++)
        places[i] = i;
    for (int v = 0; v < q.vectors; v++) {
        largest[v] = all(-FLT_MAX), total[v] = all(0);
        for (ptrdiff_t k = 0; k < padded; k++)
            queries[k][v] *= a->scaling, sums[k][v] = all(0);
    }
    for (ptrdiff_t first = 0; first < end; first += BLOCK_KEYS) {
        ptrdiff_t count = MIN(BLOCK_KEYS, end - first);
        int sees_all = 1;
        if (a->mask.values && !(count = keys_seen(&a->mask, q, first, count, &sees_all)))
            continue;
        copy_rows(&a->keys, offset_in(&a->keys, q.batch, kv_head, first), count, a->size, copy);
        multiply_rows((const float *)copy, count, padded, 1, queries, a->size, NULL, q.vectors, scores);
        if (!sees_all) {
            load_columns(&a->mask, 1, q, first, count, added);
            add_to_scores(scores, added, count, q.vectors);
        }
        if (a->bias.values) {
            load_columns(&a->bias, 0, q, first, count, added);
            add_to_scores(scores, added, count, q.vectors);
        }
        for (ptrdiff_t k = a->is_causal ? MAX(q.first - first, 0) : count; k < count; k++)
            for (int v = 0; v < q.vectors; v++)
                scores[k][v] = where(places < (float)(first + k - q.first - v * LANES), all(-INFINITY), scores[k][v]);
        weigh(scores, count, q.vectors, largest, total, decay);
        copy_rows(&a->values, offset_in(&a->values, q.batch, kv_head, first), count, a->size, copy);
        multiply_rows((const float *)copy, a->size, 1, padded, scores, count, decay, q.vectors, sums);
    }
    write_queries(a, q, sums, total);
}

KERNEL int attend(const Attention *a) {
    const ptrdiff_t padded = PIECES(a->size, LANES) * LANES, tiles = PIECES(a->tokens, TILE_M);
    Lanes *scratch = scratch_of(2 * (padded + BLOCK_KEYS) * sizeof(Lanes) + BLOCK_KEYS * padded * sizeof(float));
#pragma omp for schedule(guided) nowait
    for (ptrdiff_t unit = 0; unit < a->batch * a->heads * tiles; unit++) {
        const ptrdiff_t first = unit % tiles * TILE_M, count = MIN(TILE_M, a->tokens - first);
        const Queries q = {unit / tiles / a->heads, unit / tiles % a->heads, first, count, PIECES(count, LANES)};
        if (scratch)
            attend_tile(a, q, padded, scratch);
    }
    const int had_memory = scratch != NULL;
    free(scratch);
    return had_memory;
}
