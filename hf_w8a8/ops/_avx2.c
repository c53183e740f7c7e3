/* `quantize_rows` and `matmul` of reference.py for x86-64 with AVX2, with the same results.
 *
 * torch has no INT8 product that is both exact and fast on a processor without VNNI, and at one row its
 * per-operation overhead outweighs the arithmetic. cpu.py passes the addresses of contiguous tensors.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int32_t Sums __attribute__((vector_size(32)));

enum {
    BLOCK = 64,              /* of the rotation */
    TILE_M = 2,              /* TILE_M x TILE_N sums stay in registers */
    TILE_N = 4,
    PANEL_N = 32,            /* weight rows in one unit of work */
    PANEL_BYTES = 128 << 10, /* codes in one unit of work: they stay in L2 */
};

/* The fast Hadamard transform of 64 values, in double precision as the definition is. */
AVX2 static void rotate_block(float *block) {
    __m256d v[BLOCK / 4];
    for (int i = 0; i < BLOCK / 4; i++) {
        __m256d x = _mm256_cvtps_pd(_mm_loadu_ps(block + 4 * i));
        x = _mm256_permute_pd(x, 0x5) + x * _mm256_setr_pd(1, -1, 1, -1);
        v[i] = _mm256_permute2f128_pd(x, x, 1) + x * _mm256_setr_pd(1, 1, -1, -1);
    }
    UNROLLED for (int stride = 1; stride < BLOCK / 4; stride *= 2)
        UNROLLED for (int i = 0; i < BLOCK / 4; i++)
            if (!(i & stride)) {
                __m256d low = v[i], high = v[i + stride];
                v[i] = low + high;
                v[i + stride] = low - high;
            }
    for (int i = 0; i < BLOCK / 4; i++)
        _mm_storeu_ps(block + 4 * i, _mm256_cvtpd_ps(v[i] * 0.125));
}

AVX2 static float quantize_row(const float *x, int8_t *codes, Py_ssize_t K, Py_ssize_t width, int rotate,
                               const float *static_scale, float *scratch) {
    if (rotate) {
        memcpy(scratch, x, K * sizeof(float));
        memset(scratch + K, 0, (width - K) * sizeof(float));
        for (Py_ssize_t k = 0; k < width; k += BLOCK)
            rotate_block(scratch + k);
        x = scratch;
    }
    /* Magnitudes compare as integers, which keeps a NaN. The start value is 2^-100. */
    union { int32_t bits; float value; } largest = {0x0D800000}, item;
    for (Py_ssize_t k = 0; k < width; k++) {
        item.value = fabsf(x[k]);
        largest.bits = item.bits > largest.bits ? item.bits : largest.bits;
    }
    float scale = !isfinite(largest.value) ? NAN : static_scale ? fabsf(*static_scale) : largest.value * (1.0f / 127);
    float inverse = 1 / scale;
    const int32_t lowest = static_scale && *static_scale < 0 ? -128 : -127;
    for (Py_ssize_t k = 0; k < width; k++) {
        /* Adding 1.5 * 2^23 rounds half to even and leaves the integer in the low bits. The bits rise with the
         * sum, so they saturate as integers, which the compiler vectorizes. */
        item.value = x[k] * inverse + 12582912.0f;
        codes[k] = (int8_t)Py_MIN(Py_MAX(item.bits, 0x4B400000 + lowest), 0x4B400000 + 127);
    }
    return scale;
}

typedef struct {
    const int8_t *codes, *weight;
    const float *scales, *weight_scale, *bias;
    float *out;
    Py_ssize_t M, N, K;
    int has_lowest_code;
} Product;

/* Adds the products of 32 codes and 32 weights to eight sums. With the weight's sign moved to the code, a pair
 * of products is at most 2 * 128 * 127, so nothing saturates in 16 bits. Weights may be -128. */
AVX2 INLINE Sums add_products(Sums sums, const int8_t *codes, const int8_t *weight) {
    __m256i w = _mm256_loadu_si256((const __m256i *)weight), x = _mm256_loadu_si256((const __m256i *)codes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    return sums + (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* `rows` x TILE_N outputs, over the whole runs of 32 in K. */
AVX2 INLINE void multiply_tile(const int8_t *codes, const int8_t *const *weight, Py_ssize_t K, const int rows,
                               int32_t *totals) {
    Sums sums[TILE_M][TILE_N];
    UNROLLED for (int i = 0; i < rows * TILE_N; i++) sums[i / TILE_N][i % TILE_N] = (Sums){0};
    for (Py_ssize_t k = 0; k < K / 32 * 32; k += 32) {
        if (rows == 1) { /* decoding waits for memory, and short rows defeat the hardware's prefetcher */
            _mm_prefetch((const char *)weight[0] + TILE_N * (K + k), _MM_HINT_T0);
            _mm_prefetch((const char *)weight[0] + TILE_N * (K + k) + 64, _MM_HINT_T0);
        }
        UNROLLED for (int j = 0; j < TILE_N; j++)
            UNROLLED for (int i = 0; i < rows; i++)
                sums[i][j] = add_products(sums[i][j], codes + i * K + k, weight[j] + k);
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32((__m256i)sums[i][0], (__m256i)sums[i][1]),
                                           _mm256_hadd_epi32((__m256i)sums[i][2], (__m256i)sums[i][3]));
        __m128i whole = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
        _mm_storeu_si128((__m128i *)(totals + i * PANEL_N), whole);
    }
}

/* A code of -128 has no negative, so `add_products` gave its products with negative weights the wrong sign. */
static void mend_lowest_codes(const int8_t *codes, const int8_t *const *weight, Py_ssize_t K, Py_ssize_t columns,
                              int32_t *totals) {
    const int8_t *end = codes + K / 32 * 32;
    for (const int8_t *at = codes; (at = memchr(at, -128, end - at)); at++)
        for (int j = 0; j < columns; j++)
            totals[j] -= 256 * Py_MIN(weight[j][at - codes], 0);
}

AVX2 static void multiply_panel(const Product *p, Py_ssize_t first_m, Py_ssize_t end_m, Py_ssize_t first_n) {
    const Py_ssize_t K = p->K, columns = Py_MIN(PANEL_N, p->N - first_n);
    const int8_t *weight[PANEL_N];
    for (int j = 0; j < PANEL_N; j++) /* columns past N repeat the last one, and are not stored */
        weight[j] = p->weight + (first_n + Py_MIN(j, columns - 1)) * K;

    for (Py_ssize_t m = first_m; m < end_m; m += TILE_M) {
        const int rows = Py_MIN(TILE_M, end_m - m);
        int32_t totals[TILE_M * PANEL_N];
        for (int j = 0; j < columns; j += TILE_N)
            if (rows == TILE_M)
                multiply_tile(p->codes + m * K, weight + j, K, TILE_M, totals + j);
            else
                multiply_tile(p->codes + m * K, weight + j, K, 1, totals + j);

        for (int i = 0; i < rows; i++) {
            int32_t *total = totals + i * PANEL_N;
            float *out = p->out + (m + i) * p->N + first_n, scale = p->scales[m + i];
            if (p->has_lowest_code)
                mend_lowest_codes(p->codes + (m + i) * K, weight, K, columns, total);
            for (Py_ssize_t k = K / 32 * 32; k < K; k++)
                for (int j = 0; j < columns; j++)
                    total[j] += p->codes[(m + i) * K + k] * weight[j][k];
            for (int j = 0; j < columns; j++) {
                float value = (float)total[j] * p->weight_scale[first_n + j] * scale;
                out[j] = p->bias ? value + p->bias[first_n + j] : value;
            }
        }
    }
}

static PyObject *quantize_rows(PyObject *self, PyObject *args) {
    Py_ssize_t x, static_scale, codes, scales, M, K, width;
    int rotate, threads, out_of_memory = 0;
    if (!PyArg_ParseTuple(args, "nnnnnnnpi", &x, &static_scale, &codes, &scales, &M, &K, &width, &rotate, &threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel num_threads(threads) if (M * K > 16384) reduction(| : out_of_memory)
    {
        float *scratch = malloc((width + 1) * sizeof(float));
        out_of_memory = !scratch;
#pragma omp for
        for (Py_ssize_t m = 0; m < M; m++)
            if (scratch)
                ((float *)scales)[m] = quantize_row((const float *)x + m * K, (int8_t *)codes + m * width, K, width,
                                                    rotate, (const float *)static_scale, scratch);
        free(scratch);
    }
    Py_END_ALLOW_THREADS
    return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyObject *matmul(PyObject *self, PyObject *args) {
    Py_ssize_t codes, scales, weight, weight_scale, bias, out, M, N, K;
    int threads;
    if (!PyArg_ParseTuple(args, "nnnnnnnnni", &codes, &scales, &weight, &weight_scale, &bias, &out, &M, &N, &K,
                          &threads))
        return NULL;
    const Product p = {(const int8_t *)codes, (const int8_t *)weight, (const float *)scales,
                       (const float *)weight_scale, (const float *)bias, (float *)out, M, N, K,
                       M > 0 && K > 0 && memchr((const void *)codes, -128, M * K)};
    const Py_ssize_t panels = M / Py_MAX(PANEL_BYTES / (K + 1), 8) + 1; /* of equal height, so threads share evenly */
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for collapse(2) num_threads(threads) if (M * N * K > 65536)
    for (Py_ssize_t panel = 0; panel < panels; panel++)
        for (Py_ssize_t n = 0; n < N; n += PANEL_N)
            multiply_panel(&p, M * panel / panels, M * (panel + 1) / panels, n);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"quantize_rows", quantize_rows, METH_VARARGS, NULL},
    {"matmul", matmul, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_avx2", NULL, 0, functions};

PyMODINIT_FUNC PyInit__avx2(void) { return PyModuleDef_Init(&module); }
