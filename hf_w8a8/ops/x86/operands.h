/* What module.c hands to the kernels. Tensors are contiguous, and a pointer that may be absent is then NULL. */
#include <stddef.h>
#include <stdint.h>

enum { MAX_PARTS = 3 };

/* None, then `NORM_KINDS` and `ACTIVATIONS` of blocks.py in their order. */
typedef enum { NOTHING, RMS, LAYER, RMS_PLUS_ONE, SILU, GELU, GELU_TANH, GELU_QUICK, RELU, RELU2 } Step;

/* Rows go through a `step` first, whose result is kept in `floats`. If it is `gated`, those of `x` are twice as long.
 * Without `codes`, that is all. */
typedef struct {
    const float *x, *divisor, *static_scale, *norm_weight, *norm_bias;
    int8_t *codes;
    float *scales, *floats, eps;
    ptrdiff_t M, K, width;
    int rotate, step, gated;
} Rounding;

/* One layer of a product. */
typedef struct {
    const int8_t *weight;
    const float *weight_scale, *bias;
    ptrdiff_t N, first_column;
} Part;

/* The parts' outputs lie side by side in rows of `N`. */
typedef struct {
    const int8_t *codes;
    const float *scales, *addend;
    float *out;
    ptrdiff_t M, N, K;
    Part parts[MAX_PARTS];
    int count;
} Product;

/* [batch, heads, tokens, ...], with a last stride of one. */
typedef struct {
    const void *values;
    ptrdiff_t by_batch, by_head, by_token;
} Heads;

/* `out` is [batch, tokens, heads, size]. A bool `mask` is true where a query looks, and a `bias` is added. */
typedef struct {
    Heads queries, keys, values, mask, bias;
    float *out, scaling;
    ptrdiff_t batch, heads, kv_heads, tokens, length, size;
    int is_causal;
} Attention;

/* All threads of a parallel region call a kernel, and share its work. It returns 0 if memory ran out. */
typedef struct {
    int (*quantize_rows)(const Rounding *);
    int (*matmul)(const Product *);
    int (*attend)(const Attention *);
} Kernels;

extern const Kernels avx2, avx_vnni, avx512, avx512_vnni, amx;
