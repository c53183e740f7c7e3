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

enum {
    BLOCK = 64,              /* of the rotation */
    TILE_M = 2,              /* TILE_M x TILE_N sums stay in registers */
    TILE_N = 4,
    PANEL_N = 16,            /* weight rows in one unit of work: a cache line of output */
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
#pragma GCC unroll 4
    for (int stride = 1; stride < BLOCK / 4; stride *= 2)
#pragma GCC unroll 16
        for (int i = 0; i < BLOCK / 4; i++)
            if (!(i & stride)) {
                __m256d low = v[i], high = v[i + stride];
                v[i] = low + high;
                v[i + stride] = low - high;
            }
    for (int i = 0; i < BLOCK / 4; i++)
        _mm_storeu_ps(block + 4 * i, _mm256_cvtpd_ps(v[i] * 0.125));
}

AVX2 static float quantize_row(const float *x, int8_t *codes, Py_ssize_t K, Py_ssize_t width, int rotate,
                               float *scratch) {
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
    float scale = isfinite(largest.value) ? largest.value * (1.0f / 127) : NAN;
    float inverse = 1 / scale;
    for (Py_ssize_t k = 0; k < width; k++) {
        /* Adding 1.5 * 2^23 rounds half to even and leaves the integer in the low bits. */
        item.value = x[k] * inverse + 12582912.0f;
        codes[k] = (int8_t)item.bits;
    }
    return scale;
}

typedef struct {
    const int8_t *codes, *weight;
    const float *scales, *weight_scale, *bias;
    float *out;
    Py_ssize_t M, N, K;
} Product;

/* `rows` x TILE_N outputs. Columns past N repeat the last one and are not stored. */
AVX2 INLINE void multiply_tile(const Product *p, Py_ssize_t m, Py_ssize_t n, const int rows) {
    const Py_ssize_t K = p->K;
    const int8_t *codes = p->codes + m * K, *weight[TILE_N];
    __m256i sums[TILE_M][TILE_N] = {0};
    for (int j = 0; j < TILE_N; j++)
        weight[j] = p->weight + (n + j < p->N ? n + j : p->N - 1) * K;

    Py_ssize_t k = 0;
    for (; k + 32 <= K; k += 32) {
        if (rows == 1) /* decoding waits for memory, and short rows defeat the hardware's prefetcher */
            for (int line = 0; line < 2; line++)
                _mm_prefetch((const char *)weight[0] + TILE_N * (K + k) + 64 * line, _MM_HINT_T0);
        for (int j = 0; j < TILE_N; j++) {
            __m256i w = _mm256_loadu_si256((const __m256i *)(weight[j] + k)), magnitude = _mm256_abs_epi8(w);
            for (int i = 0; i < rows; i++) {
                /* With the weight's sign moved to the code, two products are at most 2 * 128 * 127,
                 * so the 16-bit pair sums never saturate. Codes are never -128; weights may be. */
                __m256i x = _mm256_sign_epi8(_mm256_loadu_si256((const __m256i *)(codes + i * K + k)), w);
                __m256i pairs = _mm256_maddubs_epi16(magnitude, x);
                sums[i][j] = _mm256_add_epi32(sums[i][j], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
    }
    for (int i = 0; i < rows; i++) {
        __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32(sums[i][0], sums[i][1]),
                                           _mm256_hadd_epi32(sums[i][2], sums[i][3]));
        int32_t total[TILE_N];
        _mm_storeu_si128((__m128i *)total,
                         _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
        for (int j = 0; j < TILE_N && n + j < p->N; j++) {
            for (Py_ssize_t tail = k; tail < K; tail++)
                total[j] += codes[i * K + tail] * weight[j][tail];
            float value = (float)total[j] * p->weight_scale[n + j] * p->scales[m + i];
            p->out[(m + i) * p->N + n + j] = p->bias ? value + p->bias[n + j] : value;
        }
    }
}

AVX2 static void multiply_panel(const Product *p, Py_ssize_t first_m, Py_ssize_t end_m, Py_ssize_t first_n) {
    for (Py_ssize_t m = first_m; m < end_m; m += TILE_M)
        for (Py_ssize_t n = first_n; n < first_n + PANEL_N && n < p->N; n += TILE_N)
            if (m + TILE_M <= end_m)
                multiply_tile(p, m, n, TILE_M);
            else
                multiply_tile(p, m, n, 1);
}

static PyObject *quantize_rows(PyObject *self, PyObject *args) {
    Py_ssize_t x, codes, scales, M, K, width;
    int rotate, threads, out_of_memory = 0;
    if (!PyArg_ParseTuple(args, "nnnnnnpi", &x, &codes, &scales, &M, &K, &width, &rotate, &threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel num_threads(threads) if (M * K > 16384) reduction(| : out_of_memory)
    {
        float *scratch = malloc((width + 1) * sizeof(float));
        out_of_memory = !scratch;
#pragma omp for
        for (Py_ssize_t m = 0; m < M; m++)
            if (scratch)
                ((float *)scales)[m] =
                    quantize_row((const float *)x + m * K, (int8_t *)codes + m * width, K, width, rotate, scratch);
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
                       (const float *)weight_scale, (const float *)bias, (float *)out, M, N, K};
    const Py_ssize_t panel_m = (PANEL_BYTES / TILE_M / (K + 1) + 4) * TILE_M;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for collapse(2) num_threads(threads) if (M * N * K > 65536)
    for (Py_ssize_t m = 0; m < M; m += panel_m)
        for (Py_ssize_t n = 0; n < N; n += PANEL_N)
            multiply_panel(&p, m, m + panel_m < M ? m + panel_m : M, n);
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
