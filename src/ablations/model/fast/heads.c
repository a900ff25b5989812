/* Equation 1 for short sentences where the heads fill whole vectors: each lane is one head.
 *
 * Unlike in attention.c, no lane is spent on padding or on a hidden key. Within one sentence and
 * group of LANES heads, a token is d vectors and a score is one. */
#include "kernels.h"
#ifdef FP32

/* Row i of a sentence's scores runs from column i - before to i + after, as far as there are any.
 * Rows and columns lie so many vectors apart. */
typedef struct {
    i64 rows, columns, before, after, row, column;
} Band;

static inline i64 first_of(Band band, i64 i) { return i > band.before ? i - band.before : 0; }
static inline i64 end_of(Band band, i64 i) { return smaller(band.columns, i + band.after + 1); }
static inline Band transposed(Band b) {
    return (Band){b.columns, b.rows, b.after, b.before, b.column, b.row};
}

/* From rows of [head][d] that lie `stride` floats apart, to [token][d] vectors; or back. */
INLINE void regroup_by(float *restrict to, const float *restrict from, i64 n, i64 stride, i64 d,
                       int back) {
    for (i64 i = 0; i < n; i++) {
        float *y = to + i * (back ? stride : d * LANES);
        const float *x = from + i * (back ? d * LANES : stride);
        if (d >= 8) {
            back ? transpose(y, d, x, LANES, d, LANES) : transpose(y, LANES, x, d, LANES, d);
            continue;
        }
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++)
            for (i64 c = 0; c < d; c++)
                if (back) y[lane * d + c] = x[c * LANES + lane];
                else y[c * LANES + lane] = x[lane * d + c];
    }
}
INLINE void regroup(float *to, const float *from, i64 n, i64 stride, i64 d, int back) {
    if (d == 2) regroup_by(to, from, n, stride, 2, back);
    else if (d == 4) regroup_by(to, from, n, stride, 4, back);
    else if (d == 8) regroup_by(to, from, n, stride, 8, back);
    else regroup_by(to, from, n, stride, d, back);
}
static void gather(vec *to, const float *from, i64 n, i64 stride, i64 d) {
    regroup((float *)to, from, n, stride, d, 0);
}
static void scatter(float *to, const vec *from, i64 n, i64 stride, i64 d) {
    regroup(to, (const float *)from, n, stride, d, 1);
}

/* Calls `step` for the d vectors of a token, as many at a time as stay in registers. */
#define IN_STEPS(step, ...)                                                                        \
    for (i64 c = 0; c < d;) {                                                                      \
        if (d - c >= 8) step(__VA_ARGS__, d, c, 8), c += 8;                                        \
        else if (d - c >= 4) step(__VA_ARGS__, d, c, 4), c += 4;                                   \
        else if (d - c >= 2) step(__VA_ARGS__, d, c, 2), c += 2;                                   \
        else step(__VA_ARGS__, d, c, 1), c += 1;                                                   \
    }

INLINE void add_dots(vec *scores, const vec *a, const vec *b, Band band, i64 d, i64 c, int size) {
    for (i64 i = 0; i < band.rows; i++) {
        vec x[8], *score = scores + i * band.row;
        for (int r = 0; r < size; r++) x[r] = a[i * d + c + r];
        for (i64 j = first_of(band, i), end = end_of(band, i); j < end; j++) {
            const vec *y = b + j * d + c;
            vec even = x[0] * y[0];
            for (int r = 2; r < size; r += 2) even += x[r] * y[r];
            if (size > 1) {
                vec odd = x[1] * y[1];
                for (int r = 3; r < size; r += 2) odd += x[r] * y[r];
                even += odd;
            }
            if (c) even += score[j];
            score[j] = even;
        }
    }
}

/* scores[i][j] = a[i] . b[j] */
static void dots_in_band(vec *scores, const vec *a, const vec *b, Band band, i64 d) {
    IN_STEPS(add_dots, scores, a, b, band)
}

INLINE void mix_some(vec *out, const vec *weights, const vec *b, Band band, i64 d, i64 c,
                     int size) {
    for (i64 i = 0; i < band.rows; i++) {
        vec sums[8];
        for (int r = 0; r < size; r++) sums[r] = splat(0);
        for (i64 j = first_of(band, i), end = end_of(band, i); j < end; j++) {
            vec weight = weights[i * band.row + j * band.column];
            for (int r = 0; r < size; r++) sums[r] += weight * b[j * d + c + r];
        }
        for (int r = 0; r < size; r++) out[i * d + c + r] = sums[r];
    }
}

/* out[i] = the sum over j of weights[i][j] b[j] */
static void mix(vec *out, const vec *weights, const vec *b, Band band, i64 d) {
    IN_STEPS(mix_some, out, weights, b, band)
}

static void weigh_band(vec *p, const vec *q, const vec *k, Band band, i64 d_k) {
    float scale = 1 / sqrtf(d_k);
    dots_in_band(p, q, k, band, d_k);
    for (i64 i = 0; i < band.rows; i++) {
        i64 first = first_of(band, i);
        softmax_down((float *)(p + i * band.row + first), LANES, end_of(band, i) - first, scale);
    }
}

/* Back through the softmax and the scale. */
static void unweigh_band(vec *dp, const vec *p, Band band, i64 d_k) {
    float scale = 1 / sqrtf(d_k);
    for (i64 i = 0; i < band.rows; i++, p += band.row, dp += band.row) {
        i64 first = first_of(band, i), end = end_of(band, i);
        vec mean = {0};
        for (i64 j = first; j < end; j++) mean += p[j] * dp[j];
        for (i64 j = first; j < end; j++) dp[j] = p[j] * (dp[j] - mean) * scale;
    }
}

/* Writes `out`, or with `dout` the gradients `dq` and `dkv`. Rows are as in attention.c. */
int attention_by_heads(float *out, float *dq, float *dkv, const float *dout, const float *q,
                       const float *kv, const int32_t *q_starts, const int32_t *kv_starts,
                       const Shape *s) {
    i64 d_k = s->d_k, d_v = s->d_v, keys = s->heads * d_k, values = s->heads * d_v;
    i64 both = keys + values, tokens = s->longest * (d_k + d_v), pairs = s->longest * s->longest;
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        vec *Q = (vec *)scratch((3 * tokens + 2 * pairs) * LANES, &failed);
#pragma omp for schedule(dynamic, 4)
        for (i64 b = 0; b < s->sentences; b++) {
            if (failed) continue;
            i64 n = q_starts[b + 1] - q_starts[b], m = kv_starts[b + 1] - kv_starts[b];
            Band band = {n, m, s->before, s->after, m, 1};
            vec *dO = Q + n * d_k, *K = dO + n * d_v, *V = K + m * d_k, *p = V + m * d_v;
            vec *dp = p + n * m, *result = dp + n * m;
            for (i64 h = 0; h < s->heads; h += LANES) {
                i64 at_q = q_starts[b] * keys + h * d_k, at_out = q_starts[b] * values + h * d_v;
                i64 at_k = kv_starts[b] * both + h * d_k;
                i64 at_v = kv_starts[b] * both + keys + h * d_v;
                gather(Q, q + at_q, n, keys, d_k);
                gather(K, kv + at_k, m, both, d_k);
                gather(V, kv + at_v, m, both, d_v);
                weigh_band(p, Q, K, band, d_k);
                if (!dout) {
                    mix(result, p, V, band, d_v);
                    scatter(out + at_out, result, n, values, d_v);
                    continue;
                }
                gather(dO, dout + at_out, n, values, d_v);
                dots_in_band(dp, dO, V, band, d_v);
                unweigh_band(dp, p, band, d_k);
                mix(result, dp, K, band, d_k);
                scatter(dq + at_q, result, n, keys, d_k);
                mix(result, dp, Q, transposed(band), d_k);
                scatter(dkv + at_k, result, m, both, d_k);
                mix(result, p, dO, transposed(band), d_v);
                scatter(dkv + at_v, result, m, both, d_v);
            }
        }
        free(Q);
    }
    return failed;
}
#endif
