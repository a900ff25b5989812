/* Shared by the kernels. The library is built once for each storage type `real`; all arithmetic
 * is in float. No result depends on the number of threads. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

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

#define AT(pointer) (*(vec *)(pointer))
#define HIDDEN -1e30f /* a score whose weight is zero; finite, so that it never makes a NaN */

static inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 whole_vectors(i64 n) { return (n + LANES - 1) / LANES * LANES; }
static inline vec splat(float x) { return x - (vec){0}; }
static inline vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
static inline vec larger(vec a, vec b) { return choose(a > b, a, b); }

/* Allocates whole vectors for one thread. Without memory it returns NULL and sets `*failed`, which
 * every kernel returns. That thread must still enter the shared loop, and skips its iterations. */
static inline float *scratch(i64 floats, int *failed) {
    float *room = aligned_alloc(sizeof(vec), whole_vectors(floats) * sizeof(float));
    if (!room) *failed = 1;
    return room;
}

static inline float sum_lanes(vec x) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[LANES / 4]; } u = {x};
    for (int part = 1; part < LANES / 4; part++) u.parts[0] += u.parts[part];
    return (u.parts[0][0] + u.parts[0][2]) + (u.parts[0][1] + u.parts[0][3]);
}

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2)/2 and a Taylor series for e^r. */
static inline vec exp_negative(vec x) {
    const float rounder = 12582912.0f; /* adding 1.5 * 2^23 leaves an integer in the low bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts */
    vec series = 1.0f + r * (1.0f + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24
               + r * (1.0f / 120 + r * (1.0f / 720))))));
    vec power = (vec)((((ivec)shifted + 127) & 0xff) << 23);
    return choose(x < -80.0f, splat(0), series * power);
}

/* In each lane, the softmax of `scale` times the n scores that lie `stride` floats apart. */
static inline void softmax_down(float *scores, i64 stride, i64 n, float scale) {
    float *end = scores + n * stride;
    vec top = splat(HIDDEN), total = {0};
    for (float *x = scores; x < end; x += stride) top = larger(AT(x), top);
    for (float *x = scores; x < end; x += stride) total += AT(x) = exp_negative((AT(x) - top) * scale);
    vec share = 1.0f / total;
    for (float *x = scores; x < end; x += stride) AT(x) *= share;
}

static inline void widen_row(float *restrict to, const real *restrict from, i64 n) {
    for (i64 i = 0; i < n; i++) to[i] = widen(from[i]);
}
static inline void narrow_row(real *restrict to, const float *restrict from, i64 n) {
    for (i64 i = 0; i < n; i++) to[i] = narrow(from[i]);
}
