/* Equation 1 for short sentences that lie end to end, one sentence and head at a time.
 *
 * Scores are held as [key][query], so a vector spans several queries: the softmax needs no sums
 * across lanes, and a head of size 2 fills the lanes as well as one of size 64. */
#include "common.h"

typedef struct {
    i64 sentences, heads, d_k, d_v;
    i64 before, after; /* query i sees the keys from i - before to i + after */
    i64 longest;
} Shape;

/* c[row][col] = sum over t of a[row * a_row + t * a_step] * b[t][col], in whole vectors of cols. */
static inline void product(float *c, i64 c_row, const float *a, i64 a_row, i64 a_step,
                           const float *b, i64 b_row, i64 rows, i64 depth, i64 cols) {
    for (i64 col = 0; col < cols; col += LANES) {
        i64 row = 0;
        for (; row + 4 <= rows; row += 4) {
            vec sums[4] = {0};
            for (i64 t = 0; t < depth; t++)
                for (int r = 0; r < 4; r++)
                    sums[r] += a[(row + r) * a_row + t * a_step] * AT(b + t * b_row + col);
            for (int r = 0; r < 4; r++) AT(c + (row + r) * c_row + col) = sums[r];
        }
        for (; row < rows; row++) {
            vec sum = {0};
            for (i64 t = 0; t < depth; t++)
                sum += a[row * a_row + t * a_step] * AT(b + t * b_row + col);
            AT(c + row * c_row + col) = sum;
        }
    }
}

/* From [n][width] to [width][n rounded up to whole vectors], and back. */
static void transpose_in(float *restrict to, const real *restrict from, i64 n, i64 width) {
    i64 padded = whole_vectors(n);
    for (i64 d = 0; n && d < width; d++) AT(to + (d + 1) * padded - LANES) = splat(0);
    for (i64 i = 0; i < n; i++)
#pragma GCC unroll 8
        for (i64 d = 0; d < width; d++) to[d * padded + i] = widen(from[i * width + d]);
}
static void transpose_out(real *restrict to, const float *restrict from, i64 n, i64 width) {
    i64 padded = whole_vectors(n);
    for (i64 i = 0; i < n; i++)
#pragma GCC unroll 8
        for (i64 d = 0; d < width; d++) to[i * width + d] = narrow(from[d * padded + i]);
}

/* p[key][query] = softmax over the keys of q k / sqrt(d_k), for one head. */
static inline void weigh(float *p, const float *q_t, const float *k, i64 k_row, i64 n, i64 m,
                         const Shape *s) {
    i64 padded = whole_vectors(n);
    float scale = 1 / sqrtf(s->d_k);
    vec lane;
    for (int l = 0; l < LANES; l++) lane[l] = l;
    product(p, padded, k, k_row, 1, q_t, padded, m, s->d_k, n);
    for (i64 i = 0; i < n; i += LANES) {
        float *column = p + i;
        i64 first = i > s->before ? i - s->before : 0, end = smaller(m, i + LANES + s->after);
        if (s->before < n || s->after < m) {
            vec from = lane + (float)(i - s->before), to = lane + (float)(i + s->after);
            vec key = splat(first);
            for (i64 j = first; j < end; j++, key += 1.0f)
                AT(column + j * padded) =
                    choose((key >= from) & (key <= to), AT(column + j * padded), splat(HIDDEN));
        }
        softmax_down(column + first * padded, padded, end - first, scale);
        for (i64 j = 0; j < first; j++) AT(column + j * padded) = splat(0);
        for (i64 j = end; j < m; j++) AT(column + j * padded) = splat(0);
    }
}

/* Floats in one scratch array: enough for any of them, and for a last vector that overhangs. */
static i64 scratch_size(const Shape *s) {
    i64 padded = whole_vectors(s->longest);
    return padded * (padded + whole_vectors(s->heads * (s->d_k + s->d_v)) + LANES);
}

/* Rows of q are [head][d_k]; rows of kv are [head][d_k] then [head][d_v]; of out, [head][d_v]. */
int attention_forward(real *out, const real *q, const real *kv, const int32_t *q_starts,
                      const int32_t *kv_starts, const Shape *s) {
    i64 keys = s->heads * s->d_k, values = s->heads * s->d_v, both = keys + values;
    i64 size = scratch_size(s);
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *q_t = scratch(4 * size, &failed);
        float *k = q_t + size, *v = k + keys, *p = k + size, *out_t = p + size;
#pragma omp for schedule(dynamic, 4)
        for (i64 b = 0; b < s->sentences; b++) {
            if (failed) continue;
            i64 n = q_starts[b + 1] - q_starts[b], m = kv_starts[b + 1] - kv_starts[b];
            i64 padded = whole_vectors(n);
            if (n == 0) continue;
            transpose_in(q_t, q + q_starts[b] * keys, n, keys);
            widen_row(k, kv + kv_starts[b] * both, m * both);
            for (i64 h = 0; h < s->heads; h++) {
                i64 at_k = h * s->d_k, at_v = h * s->d_v;
                weigh(p, q_t + at_k * padded, k + at_k, both, n, m, s);
                product(out_t + at_v * padded, padded, v + at_v, 1, both, p, padded, s->d_v, m, n);
            }
            transpose_out(out + q_starts[b] * values, out_t, n, values);
        }
        free(q_t);
    }
    return failed;
}

int attention_backward(real *dq, real *dkv, const real *dout, const real *q, const real *kv,
                       const int32_t *q_starts, const int32_t *kv_starts, const Shape *s) {
    i64 keys = s->heads * s->d_k, values = s->heads * s->d_v, both = keys + values;
    i64 size = scratch_size(s);
    /* A head's last vector may run into the next head's place, which is written later. The last
     * head needs spare room for it at the end of the row. */
    i64 dk_row = keys + LANES, dv_row = values + LANES;
    float scale = 1 / sqrtf(s->d_k);
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *q_t = scratch(10 * size, &failed);
        float *q_rows = q_t + size, *do_t = q_rows + size, *do_rows = do_t + size;
        float *k = do_rows + size, *v = k + keys, *p = k + size, *ds = p + size;
        float *dq_t = ds + size, *dk = dq_t + size, *dv = dk + size;
#pragma omp for schedule(dynamic, 4)
        for (i64 b = 0; b < s->sentences; b++) {
            if (failed) continue;
            i64 n = q_starts[b + 1] - q_starts[b], m = kv_starts[b + 1] - kv_starts[b];
            i64 padded = whole_vectors(n);
            transpose_in(q_t, q + q_starts[b] * keys, n, keys);
            transpose_in(do_t, dout + q_starts[b] * values, n, values);
            widen_row(q_rows, q + q_starts[b] * keys, n * keys);
            widen_row(do_rows, dout + q_starts[b] * values, n * values);
            AT(q_rows + n * keys) = AT(do_rows + n * values) = splat(0);
            widen_row(k, kv + kv_starts[b] * both, m * both);
            for (i64 h = 0; h < s->heads; h++) {
                i64 at_k = h * s->d_k, at_v = h * s->d_v;
                weigh(p, q_t + at_k * padded, k + at_k, both, n, m, s);
                product(ds, padded, v + at_v, both, 1, do_t + at_v * padded, padded, m, s->d_v, n);
                for (i64 i = 0; i < n; i += LANES) { /* back through the softmax and the scale */
                    vec mean = {0};
                    for (i64 j = i; j < m * padded; j += padded) mean += AT(p + j) * AT(ds + j);
                    for (i64 j = i; j < m * padded; j += padded)
                        AT(ds + j) = AT(p + j) * (AT(ds + j) - mean) * scale;
                }
                product(dq_t + at_k * padded, padded, k + at_k, 1, both, ds, padded, s->d_k, m, n);
                product(dk + at_k, dk_row, ds, padded, 1, q_rows + at_k, keys, m, n, s->d_k);
                product(dv + at_v, dv_row, p, padded, 1, do_rows + at_v, values, m, n, s->d_v);
            }
            transpose_out(dq + q_starts[b] * keys, dq_t, n, keys);
            for (i64 j = 0; j < m; j++) {
                narrow_row(dkv + (kv_starts[b] + j) * both, dk + j * dk_row, keys);
                narrow_row(dkv + (kv_starts[b] + j) * both + keys, dv + j * dv_row, values);
            }
        }
        free(q_t);
    }
    return failed;
}

/* For decoding: query i attends to the m rows of kv that rows[i] lists, where they lie in the
 * cache. Scores are held as [key][head]. */
int attention_to_rows(float *out, const float *q, const float *kv, const i64 *rows, i64 queries,
                      i64 m, i64 heads, i64 d_k, i64 d_v) {
    i64 keys = heads * d_k, values = heads * d_v, padded = whole_vectors(heads);
    float scale = 1 / sqrtf(d_k);
    int failed = 0;
#pragma omp parallel if (queries > 16) reduction(| : failed)
    {
        float *p = scratch(m * padded, &failed);
        if (p) memset(p, 0, m * padded * sizeof(float));
#pragma omp for
        for (i64 i = 0; i < queries; i++) {
            if (failed) continue;
            for (i64 j = 0; j < m; j++) {
                const float *query = q + i * keys, *k = kv + rows[i * m + j] * (keys + values);
                for (i64 h = 0; h < heads; h++, query += d_k, k += d_k) {
                    vec sums = {0};
                    i64 d = 0;
                    for (; d + LANES <= d_k; d += LANES) sums += AT(query + d) * AT(k + d);
                    float score = d ? sum_lanes(sums) : 0;
                    for (; d < d_k; d++) score += query[d] * k[d];
                    p[j * padded + h] = score;
                }
            }
            for (i64 h = 0; h < heads; h += LANES) softmax_down(p + h, padded, m, scale);
            for (i64 h = 0; h < heads; h++) {
                const float *v = kv + keys + h * d_v;
                float *to = out + i * values + h * d_v;
                i64 d = 0;
                for (; d + LANES <= d_v; d += LANES) {
                    vec sums = {0};
                    for (i64 j = 0; j < m; j++)
                        sums += p[j * padded + h] * AT(v + rows[i * m + j] * (keys + values) + d);
                    AT(to + d) = sums;
                }
                for (; d < d_v; d++) {
                    float sum = 0;
                    for (i64 j = 0; j < m; j++)
                        sum += p[j * padded + h] * v[rows[i * m + j] * (keys + values) + d];
                    to[d] = sum;
                }
            }
        }
        free(p);
    }
    return failed;
}
