/* All that differs between the sets of instructions. */
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifndef HAS_AMX
#define HAS_AMX 0
#endif

#define KERNEL static __attribute__((target(INSTRUCTIONS)))
#define INLINE KERNEL inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PIECES(length, piece) (((length) + (piece) - 1) / (piece))

/* They may lie at any address. The build allows them over memory of any type. */
#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1)))
typedef int32_t Ints VECTOR(4 * LANES);
typedef uint32_t Sums VECTOR(4 * LANES); /* they may wrap */
typedef float Floats VECTOR(4 * LANES);
typedef double Doubles VECTOR(4 * LANES);
typedef long long Half VECTOR(2 * LANES);

#if LANES == 16
#define WIDE(name) _mm512_##name
typedef __m512i Wide;
#else
#define WIDE(name) _mm256_##name
typedef __m256i Wide;
#endif

/* A tile's tokens. Their vectors leave enough registers for six rows of sums. */
enum { TILE_VECTORS = LANES / 4, TILE_M = TILE_VECTORS * LANES };

/* 2 * LANES codes, in 16 bits each. */
INLINE Sums widened(const int8_t *codes) { return (Sums)WIDE(cvtepi8_epi16)(*(const Half *)codes); }

/* Adds to each sum two products of 16-bit numbers. */
INLINE Sums add_pairs(Sums sums, Sums a, Sums b) { return sums + (Sums)WIDE(madd_epi16)((Wide)a, (Wide)b); }

#if HAS_VNNI
/* Adds to each sum four products of an unsigned byte and a signed one. */
INLINE Sums add_quads(Sums sums, Sums unsigned_bytes, Sums signed_bytes) {
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sums;
}
#endif

INLINE uint32_t sum_of(Sums sums) {
    uint32_t total = 0;
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total;
}

/* Of LANES x LANES values. Each round weaves the first half of the rows into the second. */
INLINE void transpose(Sums rows[LANES]) {
    Sums woven[LANES];
#if LANES == 16
    const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLLED for (int round = 0; round < 4; round++) {
        UNROLLED for (int i = 0; i < 16; i++)
            woven[i] = (Sums)_mm512_permutex2var_epi32((Wide)rows[i / 2], (Wide)(low + i % 2 * 8), (Wide)rows[i / 2 + 8]);
        UNROLLED for (int i = 0; i < 16; i++) rows[i] = woven[i];
    }
#else
    UNROLLED for (int i = 0; i < 4; i++) { /* the weaving of AVX2 stays within halves, so those are swapped first */
        Wide first = (Wide)rows[i], second = (Wide)rows[i + 4];
        rows[i] = (Sums)_mm256_permute2x128_si256(first, second, 0x20);
        rows[i + 4] = (Sums)_mm256_permute2x128_si256(first, second, 0x31);
    }
    UNROLLED for (int round = 0; round < 2; round++) {
        UNROLLED for (int i = 0; i < 8; i++) {
            Wide first = (Wide)rows[i / 4 * 4 + i % 4 / 2], second = (Wide)rows[i / 4 * 4 + i % 4 / 2 + 2];
            woven[i] = (Sums)(i % 2 ? _mm256_unpackhi_epi32(first, second) : _mm256_unpacklo_epi32(first, second));
        }
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = woven[i];
    }
#endif
}

/* The steps of a Hadamard transform that stay within one vector. */
INLINE Doubles rotated_within(const float *values) {
#if LANES == 16
    Doubles x = _mm512_cvtps_pd(_mm256_loadu_ps(values));
    x = _mm512_fmadd_pd(x, (Doubles){1, -1, 1, -1, 1, -1, 1, -1}, _mm512_permute_pd(x, 0x55));
    x = _mm512_fmadd_pd(x, (Doubles){1, 1, -1, -1, 1, 1, -1, -1}, _mm512_permutex_pd(x, 0x4E));
    return _mm512_fmadd_pd(x, (Doubles){1, 1, 1, 1, -1, -1, -1, -1}, _mm512_shuffle_f64x2(x, x, 0x4E));
#else
    Doubles x = _mm256_cvtps_pd(_mm_loadu_ps(values));
    x = _mm256_fmadd_pd(x, (Doubles){1, -1, 1, -1}, _mm256_permute_pd(x, 0x5));
    return _mm256_fmadd_pd(x, (Doubles){1, 1, -1, -1}, _mm256_permute2f128_pd(x, x, 1));
#endif
}

INLINE void store_as_floats(float *target, Doubles x) { *(Half *)target = (Half)WIDE(cvtpd_ps)(x); }

INLINE Floats all(float value) { return WIDE(set1_ps)(value); }
INLINE Floats times_plus(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE Floats where(Ints holds, Floats a, Floats b) { return (Floats)((holds & (Ints)a) | (~holds & (Ints)b)); }

/* A NaN in `x` stays. */
INLINE Floats at_least(Floats x, Floats bound) { return WIDE(max_ps)(bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return WIDE(min_ps)(bound, x); }

/* The first `count` values, and then zeros. Neither touches memory past them. */
INLINE Floats load_some(const float *values, ptrdiff_t count) {
    Floats some = {0};
    return count >= LANES ? *(const Floats *)values : *(Floats *)memcpy(&some, values, count * sizeof(float));
}

INLINE void store_some(float *target, Floats values, ptrdiff_t count) {
    if (count >= LANES)
        *(Floats *)target = values;
    else
        memcpy(target, &values, count * sizeof(float));
}

/* LANES bytes, in 32 bits each. */
INLINE Ints load_bytes(const int8_t *bytes) {
#if LANES == 16
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
#else
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
#endif
}

/* Within two bits. It is 0 below -60, so that no product with it is a slow subnormal, and stops rising at 88. */
INLINE Floats exp_of(Floats x) {
    const Floats bounded = at_most(at_least(x, all(-60)), all(88));
    const Floats shifted = times_plus(bounded, all(1.44269504f), all(12582912 + 127)), n = shifted - (12582912 + 127);
    const Floats rest = times_plus(n, all(2.12194440e-4f), times_plus(n, all(-0.693359375f), bounded)); /* of ln 2 */
    const float factorials[] = {720, 120, 24, 6, 2, 1, 1};
    Floats series = all(1.0f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = times_plus(series, rest, all(1 / factorials[i]));
    return where(x < -60, all(0), series * (Floats)((Sums)shifted << 23));
}

INLINE void *scratch_of(size_t bytes) { return aligned_alloc(64, PIECES(bytes + 1, 64) * 64); }
