/* A panel times packed codes, with the sums in AMX's registers of 16 x 64 bytes. product.h includes it. */
enum { LINE = LANES * GROUP };

static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} FULL_REGISTERS = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

/* The compiler does not know which memory AMX's instructions touch. */
#define SETTLE_MEMORY __asm__ volatile("" ::: "memory")

/* TILE_N x 2 vectors of totals. Meanwhile it fetches as many weights from `ahead`, if that is given. */
INLINE void multiply_tile(const Sums *codes, const int8_t *weight, ptrdiff_t stride, ptrdiff_t K, const int8_t *ahead,
                          Sums totals[][TILE_VECTORS], int vector) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (ptrdiff_t k = 0; k < K; k += LINE, codes += LANES * TILE_VECTORS) {
        _tile_loadd(4, weight + k, stride);
        _tile_loadd(6, codes + vector, sizeof *totals);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, codes + vector + 1, sizeof *totals);
        _tile_dpbssd(1, 4, 7);
        _tile_loadd(5, weight + LANES * stride + k, stride);
        _tile_dpbssd(2, 5, 6);
        _tile_dpbssd(3, 5, 7);
        if (ahead)
            UNROLLED for (int j = 0; j < TILE_N; j++) __builtin_prefetch(ahead + k * TILE_N + j * LINE, 0, 2);
    }
    _tile_stored(0, totals[0] + vector, sizeof *totals);
    _tile_stored(1, totals[0] + vector + 1, sizeof *totals);
    _tile_stored(2, totals[LANES] + vector, sizeof *totals);
    _tile_stored(3, totals[LANES] + vector + 1, sizeof *totals);
}

KERNEL void multiply_packed(const Product *p, Panel panel, ptrdiff_t first_m, ptrdiff_t tokens, const Sums *packed,
                            ptrdiff_t padded_steps, Sums *copies) {
    const ptrdiff_t K = p->K;
    const int8_t *const own = panel.part->weight + panel.first * K, *weight = own;
    ptrdiff_t stride = K;
    if (K % LINE || panel.columns % TILE_N) { /* a register would load past the weight's end */
        weight = (const int8_t *)copies, stride = PIECES(K, LINE) * LINE;
        for (int j = 0; j < panel.columns; j++) /* what lies in the rows past N is not stored */
            for (ptrdiff_t k = 0; k < K; k += LINE)
                copies[(j * stride + k) / LINE] = load_groups(own + j * K + k, K - k);
    }
    SETTLE_MEMORY;
    _tile_loadconfig(&FULL_REGISTERS);
    for (ptrdiff_t m = 0; m < tokens; m += TILE_M, packed += padded_steps * TILE_VECTORS) {
        Sums totals[PANEL_N][TILE_VECTORS] __attribute__((aligned(64)));
        for (ptrdiff_t row = first_m + m; row < first_m + MIN(m + TILE_M, tokens); row++)
            fetch_row(p, panel, row);
        for (int vector = 0; vector * LANES < MIN(TILE_M, tokens - m); vector += 2)
            for (int j = 0; j < panel.columns; j += TILE_N) {
                const int8_t *ahead = m || vector ? NULL : own + (PANEL_N + j) * K;
                multiply_tile(packed, weight + j * stride, stride, K, ahead, totals + j, vector);
            }
        SETTLE_MEMORY;
        write_tile(p, panel, first_m + m, MIN(TILE_M, tokens - m), totals);
        SETTLE_MEMORY;
    }
    _tile_release();
}
