/* A panel times packed codes, with the sums in vector registers. product.h includes it. */
typedef uint32_t Group __attribute__((aligned(1)));

/* Gives LANES rows of a panel in whole groups, in place if it can, and the totals that make up for the codes' 128. */
INLINE Sums prepare_rows(Panel panel, int first, ptrdiff_t K, Sums *copies, const Group **rows) {
    const int is_copied = !HAS_VNNI || K % GROUP;
    Sums sums[LANES], total = {0};
    for (int j = 0; j < LANES; j++) { /* columns past N repeat the last one, and are not stored */
        const int8_t *row = panel.part->weight + (panel.first + MIN(first + j, panel.columns - 1)) * K;
        Sums *copy = copies + (first + j) * (PIECES(K, LANES * GROUP) + 1), sum = {0};
        rows[j] = is_copied ? (const Group *)copy : (const Group *)row;
        for (ptrdiff_t k = 0; k < K; k += LANES * GROUP) {
            const Sums groups = load_groups(row + k, K - k);
            if (is_copied)
                *copy++ = groups;
#if HAS_VNNI
            sum = add_quads(sum, (Sums){0} + 0x80808080, groups);
#endif
        }
        sums[j] = sum;
    }
    transpose(sums);
    UNROLLED for (int j = 0; j < LANES * HAS_VNNI; j++) total -= sums[j];
    return total;
}

/* Adds `steps` to TILE_N x `vectors` sums. Meanwhile it fetches as many weights from `ahead`. */
INLINE void multiply_tile(const Sums *codes, const Group *const *weight, ptrdiff_t first, ptrdiff_t steps,
                          const int vectors, const int8_t *ahead, Sums totals[][TILE_VECTORS]) {
    Sums sums[TILE_N][TILE_VECTORS];
    const Group *rows[TILE_N];
    UNROLLED for (int j = 0; j < TILE_N; j++) {
        rows[j] = weight[j];
        UNROLLED for (int i = 0; i < vectors; i++) sums[j][i] = totals[j][i];
    }
    for (ptrdiff_t step = first; step < first + steps; step++, ahead += TILE_N * GROUP) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int j = 0; j < TILE_N; j++) {
            const Sums group = (Sums){0} + rows[j][step];
            UNROLLED for (int i = 0; i < vectors; i++) {
#if HAS_VNNI
                sums[j][i] = add_quads(sums[j][i], codes[step * TILE_VECTORS + i], group);
#else
                sums[j][i] = add_pairs(sums[j][i], codes[step * TILE_VECTORS + i], group);
                __asm__("" : "+v"(sums[j][i])); /* or the compiler would keep more values than there are registers */
#endif
            }
        }
    }
    UNROLLED for (int j = 0; j < TILE_N; j++)
        UNROLLED for (int i = 0; i < vectors; i++) totals[j][i] = sums[j][i];
}

KERNEL void multiply_packed(const Product *p, Panel panel, ptrdiff_t first_m, ptrdiff_t tokens, const Sums *packed,
                            ptrdiff_t padded_steps, Sums *copies) {
    const ptrdiff_t K = p->K, steps = PIECES(K, GROUP);
    const int8_t *own = panel.part->weight + panel.first * K;
    const Group *weight[PANEL_N];
    uint32_t starts[PANEL_N];
    for (int j = 0; j < PANEL_N; j += LANES)
        *(Sums *)(starts + j) = prepare_rows(panel, j, K, copies, weight + j);

    for (ptrdiff_t m = 0; m < tokens; m += TILE_M, packed += padded_steps * TILE_VECTORS) {
        Sums totals[PANEL_N][TILE_VECTORS] __attribute__((aligned(64)));
        for (int j = 0; j < PANEL_N; j++)
            UNROLLED for (int i = 0; i < TILE_VECTORS; i++) totals[j][i] = (Sums){0} + starts[j];
        for (ptrdiff_t row = first_m + m; row < first_m + MIN(m + TILE_M, tokens); row++)
            fetch_row(p, panel, row);
        const int8_t *ahead = own + PANEL_N * K;
        const int vectors = PIECES(MIN(TILE_M, tokens - m), LANES);
        for (ptrdiff_t first = 0; first < steps; first += RUN)
            for (int j = 0; j < panel.columns; j += TILE_N, ahead += MIN(RUN, steps - first) * TILE_N * GROUP)
                UNROLLED for (int known = 1; known <= TILE_VECTORS; known++) /* each count gets code of its own */
                    if (vectors == known)
                        multiply_tile(packed, weight + j, first, MIN(RUN, steps - first), known, ahead, totals + j);
        write_tile(p, panel, first_m + m, MIN(TILE_M, tokens - m), totals);
    }
}
