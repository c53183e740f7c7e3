/* `quantize_rows` of reference.py, with the same results, and a norm or an activation ahead of it. */
enum { BLOCK = 64, DOUBLES = LANES / 2 };

/* The fast Hadamard transform of one block, in double precision as the definition is. */
INLINE void rotate_block(const float *block, float *out) {
    Doubles v[BLOCK / DOUBLES];
    UNROLLED for (int i = 0; i < BLOCK / DOUBLES; i++) v[i] = rotated_within(block + DOUBLES * i);
    UNROLLED for (int stride = 1; stride < BLOCK / DOUBLES; stride *= 2)
        UNROLLED for (int i = 0; i < BLOCK / DOUBLES; i++)
            if (!(i & stride)) {
                Doubles low = v[i], high = v[i + stride];
                v[i] = low + high;
                v[i + stride] = low - high;
            }
    UNROLLED for (int i = 0; i < BLOCK / DOUBLES; i++) store_as_floats(out + DOUBLES * i, v[i] * 0.125);
}

INLINE float mean_of(const float *x, ptrdiff_t K, float center, const int squares) {
    Floats sums = {0};
    float total = 0;
    ptrdiff_t k = 0;
    for (; k + LANES <= K; k += LANES) {
        const Floats apart = *(const Floats *)(x + k) - center;
        sums += squares ? apart * apart : apart;
    }
    for (; k < K; k++)
        total += (x[k] - center) * (squares ? x[k] - center : 1);
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total / K;
}

KERNEL void normalize(const Rounding *r, const float *x, float *restrict out) {
    const ptrdiff_t K = r->K;
    const float *weight = r->norm_weight, *bias = r->norm_bias, one = r->step == RMS_PLUS_ONE;
    const float mean = r->step == LAYER ? mean_of(x, K, 0, 0) : 0, inverse = 1 / sqrtf(mean_of(x, K, mean, 1) + r->eps);
    for (ptrdiff_t k = 0; k < K; k++)
        out[k] = (x[k] - mean) * inverse * (weight[k] + one) + (bias ? bias[k] : 0);
}

/* The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, within 7.5e-8. */
INLINE Floats gelu(Floats x) {
    const Floats t = 1 / times_plus(at_least(x, -x), all(0.2316419f), all(1));
    const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats series = all(1.330274429f * 0.39894228f);
    UNROLLED for (int i = 0; i < 4; i++) series = times_plus(series, t, all(terms[i] * 0.39894228f));
    const Floats tail = series * t * exp_of(x * x * -0.5f);
    return x * where(x < 0, tail, 1 - tail);
}

INLINE Floats activated(Floats x, const Step step) {
    if (step >= RELU)
        return at_least(x, all(0)) * (step == RELU2 ? at_least(x, all(0)) : all(1));
    if (step == GELU)
        return gelu(x);
    const Floats slope = step == GELU_TANH ? 1.59576912f + 0.0713548163f * x * x : all(step == SILU ? 1 : 1.702f);
    return x / (1 + exp_of(-x * slope));
}

KERNEL void activate(const Rounding *r, const float *x, float *out) {
    const ptrdiff_t K = r->K, gated = r->gated;
    UNROLLED for (Step known = SILU; known <= RELU2; known++) /* each gets code of its own */
        for (ptrdiff_t k = 0; k < (r->step == known ? K : 0); k += LANES) {
            const Floats values = activated(load_some(x + k, K - k), known);
            store_some(out + k, gated ? values * load_some(x + K + k, K - k) : values, K - k);
        }
}

/* Gives the row's scale. The compiler vectorizes the plain loops. */
KERNEL float quantize_row(const Rounding *r, const float *x, int8_t *restrict codes, float *scratch) {
    const ptrdiff_t K = r->K, width = r->width;
    const float *divisor = r->divisor, *static_scale = r->static_scale;
    if (divisor) {
        for (ptrdiff_t k = 0; k < K; k++)
            scratch[k] = x[k] / divisor[k];
        x = scratch;
    } else if (K < width) {
        x = memcpy(scratch, x, K * sizeof(float));
    }
    if (r->rotate) {
        memset(scratch + K, 0, (width - K) * sizeof(float));
        for (ptrdiff_t k = 0; k < width; k += BLOCK)
            rotate_block(x + k, scratch + k);
        x = scratch;
    }
    /* Magnitudes compare as integers, which keeps a NaN. The start value is 2^-100. */
    union { int32_t bits; float value; } largest = {0x0D800000}, item;
    for (ptrdiff_t k = 0; k < width; k++) {
        item.value = fabsf(x[k]);
        largest.bits = item.bits > largest.bits ? item.bits : largest.bits;
    }
    float scale = !isfinite(largest.value) ? NAN : static_scale ? fabsf(*static_scale) : largest.value * (1.0f / 127);
    float inverse = 1 / scale;
    const int32_t lowest = static_scale && *static_scale < 0 ? -128 : -127;
    for (ptrdiff_t k = 0; k < width; k++) {
        /* Adding 1.5 * 2^23 rounds half to even and leaves the integer in the low bits. The bits rise with the
         * sum, so they saturate as integers. */
        item.value = x[k] * inverse + 12582912.0f;
        codes[k] = (int8_t)MIN(MAX(item.bits, 0x4B400000 + lowest), 0x4B400000 + 127);
    }
    return scale;
}

KERNEL int quantize_rows(const Rounding *r) {
    float *scratch = scratch_of((r->width + r->K) * sizeof(float));
#pragma omp for nowait
    for (ptrdiff_t m = 0; m < r->M; m++) {
        if (!scratch)
            continue;
        const float *x = r->x + m * r->K * (1 + r->gated);
        if (r->step != NOTHING) {
            float *floats = r->floats ? r->floats + m * r->K : scratch + r->width;
            (r->step < SILU ? normalize : activate)(r, x, floats);
            x = floats;
        }
        if (r->codes)
            r->scales[m] = quantize_row(r, x, r->codes + m * r->width, scratch);
    }
    const int had_memory = scratch != NULL;
    free(scratch);
    return had_memory;
}
