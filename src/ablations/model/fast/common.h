/* Shared by the kernels. The library is built once for each storage type `real`; all arithmetic
 * is in float. No result depends on the number of threads. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __AVX__
#include <immintrin.h>
#endif

#ifdef BF16
typedef uint16_t real;
static inline float widen(real x) {
    union { uint32_t bits; float value; } u = {(uint32_t)x << 16};
    return u.value;
}
static inline real narrow(float x) { /* to nearest, ties to even */
    union { float value; uint32_t bits; } u = {x};
    return (u.bits + 0x7fff + (u.bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
static inline float widen(real x) { return x; }
static inline real narrow(float x) { return x; }
#endif

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline)) /* so that constant sizes unroll */
#define AT(pointer) (*(vec *)(pointer))
#define HIDDEN -1e30f /* a score whose weight is zero; finite, so that it never makes a NaN */

static inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 whole_vectors(i64 n) { return (n + LANES - 1) / LANES * LANES; }
static inline vec splat(float x) { return x - (vec){0}; }
static inline vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
static inline vec larger(vec a, vec b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* Allocates whole vectors for one thread. Without memory it returns NULL and sets `*failed`, which
 * every kernel returns. That thread must still enter the shared loop, and skips its iterations. */
static inline float *scratch(i64 floats, int *failed) {
    float *room = aligned_alloc(sizeof(vec), whole_vectors(floats) * sizeof(float));
    if (!room) *failed = 1;
    return room;
}

/* The calling thread's share of n things, in whole multiples. */
typedef struct {
    i64 start, end;
} Range;
static inline Range own_range(i64 n, i64 multiple) {
    i64 thread = 0, threads = 1, count = (n + multiple - 1) / multiple;
#ifdef _OPENMP
    thread = omp_get_thread_num(), threads = omp_get_num_threads();
#endif
    return (Range){count * thread / threads * multiple,
                   smaller(count * (thread + 1) / threads * multiple, n)};
}

static inline float sum_lanes(vec x) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[LANES / 4]; } u = {x};
    for (int part = 1; part < LANES / 4; part++) u.parts[0] += u.parts[part];
    return (u.parts[0][0] + u.parts[0][2]) + (u.parts[0][1] + u.parts[0][3]);
}

#define LOG2_E 1.44269504f

/* 2^x for x <= 0, as 2^n 2^r with |r| <= 1/2. The polynomial for 2^r is good to 1e-7. */
static inline vec exp2_negative(vec x) {
    const float rounder = 12582912.0f + 127; /* adding it leaves the exponent in the low bits */
    vec shifted = x + rounder, r = x - (shifted - rounder);
    vec series = 1.0f + r * (0.693146978f + r * (0.24022242f + r * (0.0555073377f
               + r * (0.00967151753f + r * 0.00132647352f))));
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    return (vec)(~(x < -115.0f) & (ivec)(series * (vec)((bits)shifted << 23)));
}

/* In each lane, the softmax of `scale` times the n scores that lie `stride` floats apart. */
static inline void softmax_down(float *scores, i64 stride, i64 n, float scale) {
    float *end = scores + n * stride;
    vec top = splat(HIDDEN), total = {0};
    for (float *x = scores; x < end; x += stride) top = larger(AT(x), top);
    for (float *x = scores; x < end; x += stride)
        total += AT(x) = exp2_negative((AT(x) - top) * (scale * LOG2_E));
    vec share = 1.0f / total;
    for (float *x = scores; x < end; x += stride) AT(x) *= share;
}

static inline void widen_row(float *restrict to, const real *restrict from, i64 n) {
    for (i64 i = 0; i < n; i++) to[i] = widen(from[i]);
}
static inline void narrow_row(real *restrict to, const float *restrict from, i64 n) {
    for (i64 i = 0; i < n; i++) to[i] = narrow(from[i]);
}

/* Returns the rows as floats, which are copied to `room` if they are not. */
static inline const float *as_floats(float *room, const real *rows, i64 n) {
#ifdef FP32
    return rows;
#else
    widen_row(room, rows, n);
    return room;
#endif
}

/* to[column][row] = from[row][column]. Their rows lie `to_row` and `from_row` floats apart. */
static inline void transpose(float *restrict to, i64 to_row, const float *restrict from,
                             i64 from_row, i64 rows, i64 columns) {
    i64 done = 0;
#ifdef __AVX__
    done = rows < 8 ? 0 : columns / 4 * 4;
    for (i64 next = 0; done && next < rows; next += 8) {
        i64 row = smaller(next, rows - 8); /* the last eight may overlap the ones before */
        for (i64 column = 0; column < done; column += 4) {
            const float *x = from + row * from_row + column;
            float *y = to + column * to_row + row;
            __m256 in[4];
            for (int r = 0; r < 4; r++)
                in[r] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(x + r * from_row)),
                                             _mm_loadu_ps(x + (r + 4) * from_row), 1);
            __m256 a = _mm256_unpacklo_ps(in[0], in[1]), b = _mm256_unpacklo_ps(in[2], in[3]);
            __m256 c = _mm256_unpackhi_ps(in[0], in[1]), d = _mm256_unpackhi_ps(in[2], in[3]);
            _mm256_storeu_ps(y, _mm256_shuffle_ps(a, b, 0x44));
            _mm256_storeu_ps(y + to_row, _mm256_shuffle_ps(a, b, 0xee));
            _mm256_storeu_ps(y + 2 * to_row, _mm256_shuffle_ps(c, d, 0x44));
            _mm256_storeu_ps(y + 3 * to_row, _mm256_shuffle_ps(c, d, 0xee));
        }
    }
#endif
    for (i64 column = done; column < columns; column++)
        for (i64 row = 0; row < rows; row++)
            to[column * to_row + row] = from[row * from_row + column];
}
