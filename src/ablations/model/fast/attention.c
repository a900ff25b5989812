/* Equation 1 for short sentences that lie end to end, one sentence and head at a time.
 *
 * Scores are held as [key][query], so a vector spans several queries: the softmax needs no sums
 * across lanes, and a head of size 2 fills the lanes as well as one of size 64. */
#include "kernels.h"

/* c[row][col] = sum over t of a[row * a_row + t * a_step] * b[t][col], for one vector of cols. */
INLINE void product_rows(float *c, i64 c_row, const float *a, i64 a_row, i64 a_step, const float *b,
                         i64 b_row, int rows, i64 depth) {
    vec sums[8];
    for (int r = 0; r < rows; r++) sums[r] = splat(0);
    for (i64 t = 0; t < depth; t++, a += a_step, b += b_row) {
        vec y = AT(b);
        for (int r = 0; r < rows; r++) sums[r] += a[r * a_row] * y;
    }
    for (int r = 0; r < rows; r++) AT(c + r * c_row) = sums[r];
}

/* The same for any number of rows. Where eight do not divide them, the last ones are made twice. */
INLINE void product(float *c, i64 c_row, const float *a, i64 a_row, i64 a_step, const float *b,
                    i64 b_row, i64 rows, i64 depth) {
    for (i64 row = 0; row < rows;) {
#define LAST(height)                                                                               \
    row = smaller(row + height, rows),                                                             \
    product_rows(c + (row - height) * c_row, c_row, a + (row - height) * a_row, a_row, a_step, b,  \
                 b_row, height, depth)
        if (rows >= 8 && rows - row > 4) LAST(8);
        else if (rows >= 4) LAST(4);
        else if (rows >= 2) LAST(2);
        else LAST(1);
    }
}

/* scores[j] (+)= sum over d of a[j][d] * b[d], for `depth` vectors b that stay in registers. */
INLINE void dots_of(float *scores, i64 padded, const float *a, i64 a_row, const float *b, i64 m,
                    int depth, int adds) {
    vec y[8];
    for (int d = 0; d < depth; d++) y[d] = AT(b + d * padded);
    for (i64 j = 0; j < m; j++, a += a_row, scores += padded) {
        vec even = adds ? AT(scores) : splat(0), odd = {0};
        for (int d = 0; d < depth; d += 2) even += a[d] * y[d];
        for (int d = 1; d < depth; d += 2) odd += a[d] * y[d];
        AT(scores) = even + odd;
    }
}

INLINE void dots(float *scores, i64 padded, const float *a, i64 a_row, const float *b, i64 m,
                 i64 depth) {
    for (i64 d = 0; d < depth;) {
#define NEXT(size) dots_of(scores, padded, a + d, a_row, b + d * padded, m, size, d > 0), d += size
        if (depth - d >= 8) NEXT(8);
        else if (depth - d >= 4) NEXT(4);
        else if (depth - d >= 2) NEXT(2);
        else NEXT(1);
    }
}

/* From [n][width] to [width][n rounded up to whole vectors], and back. */
static void transpose_in(float *to, const float *from, i64 n, i64 width) {
    i64 padded = whole_vectors(n);
    for (i64 d = 0; n && d < width; d++) AT(to + (d + 1) * padded - LANES) = splat(0);
    transpose(to, padded, from, width, n, width);
}
static void transpose_out(real *to, float *room, const float *from, i64 n, i64 width) {
    i64 padded = whole_vectors(n);
    transpose(room, width, from, padded, width, padded);
    narrow_row(to, room, n * width);
}

/* The keys that some of the queries from i to i + LANES may see. */
typedef struct {
    i64 first, count;
} Keys;
static inline Keys keys_for(i64 i, i64 n, i64 m, const Shape *s) {
    i64 first = i > s->before ? i - s->before : 0;
    return (Keys){first, smaller(m, smaller(i + LANES, n) + s->after) - first};
}

/* p[key] = softmax over those keys of q k / sqrt(d_k). `p` and `k` start at the first of them. */
INLINE void weigh(float *p, const float *q_t, const float *k, i64 k_row, i64 i, Keys keys, i64 n,
                  i64 m, const Shape *s) {
    i64 padded = whole_vectors(n);
    dots(p, padded, k, k_row, q_t, keys.count, s->d_k);
    if (s->before < n || s->after < m) {
        vec lane, key = splat(keys.first);
        for (int l = 0; l < LANES; l++) lane[l] = l;
        vec from = lane + (float)(i - s->before), to = lane + (float)(i + s->after);
        for (i64 j = 0; j < keys.count; j++, key += 1.0f)
            AT(p + j * padded) =
                choose((key >= from) & (key <= to), AT(p + j * padded), splat(HIDDEN));
    }
    softmax_down(p, padded, keys.count, 1 / sqrtf(s->d_k));
}

/* Floats in one scratch array: enough for any of them, and for a last vector that overhangs. */
static i64 scratch_size(const Shape *s) {
    i64 padded = whole_vectors(s->longest);
    return padded * (padded + whole_vectors(s->heads * (s->d_k + s->d_v)) + LANES);
}

static void clear_filler(real *x, i64 first, i64 rows, i64 width) {
    if (first < rows) memset(x + first * width, 0, (rows - first) * width * sizeof(real));
}

/* Rows of q are [head][d_k]; rows of kv are [head][d_k] then [head][d_v]; of out, [head][d_v]. */
int attention_forward(real *out, const real *q, const real *kv, const int32_t *q_starts,
                      const int32_t *kv_starts, const Shape *shape) {
    i64 keys = shape->heads * shape->d_k, values = shape->heads * shape->d_v, both = keys + values;
    i64 size = scratch_size(shape);
    int failed = 0;
    clear_filler(out, q_starts[shape->sentences], shape->rows, values);
#ifdef FP32
    if (shape->heads % LANES == 0)
        return attention_by_heads(out, NULL, NULL, NULL, q, kv, q_starts, kv_starts, shape);
#endif
#pragma omp parallel reduction(| : failed)
    {
        const Shape s = *shape; /* a copy, which no store can change */
        float *q_t = scratch(4 * size, &failed);
        float *room = q_t + size, *p = room + size, *out_t = p + size;
#pragma omp for schedule(dynamic, 4)
        for (i64 b = 0; b < s.sentences; b++) {
            if (failed) continue;
            i64 n = q_starts[b + 1] - q_starts[b], m = kv_starts[b + 1] - kv_starts[b];
            i64 padded = whole_vectors(n);
            if (n == 0) continue;
            transpose_in(q_t, as_floats(room, q + q_starts[b] * keys, n * keys), n, keys);
            const float *rows = as_floats(room, kv + kv_starts[b] * both, m * both);
            for (i64 i = 0; i < n; i += LANES) {
                Keys seen = keys_for(i, n, m, &s);
                const float *k = rows + seen.first * both, *v = k + keys;
                for (i64 h = 0; h < s.heads; h++) {
                    i64 at_k = h * s.d_k, at_v = h * s.d_v;
                    weigh(p, q_t + at_k * padded + i, k + at_k, both, i, seen, n, m, &s);
                    product(out_t + at_v * padded + i, padded, v + at_v, 1, both, p, padded, s.d_v,
                            seen.count);
                }
            }
            transpose_out(out + q_starts[b] * values, room, out_t, n, values);
        }
        free(q_t);
    }
    return failed;
}

int attention_backward(real *dq, real *dkv, const real *dout, const real *q, const real *kv,
                       const int32_t *q_starts, const int32_t *kv_starts, const Shape *shape) {
    i64 keys = shape->heads * shape->d_k, values = shape->heads * shape->d_v, both = keys + values;
    i64 size = scratch_size(shape);
    /* A head's last vector may run into the next head's place, which is written later. The last
     * head needs spare room for it at the end of the row. */
    i64 dk_row = keys + LANES, dv_row = values + LANES;
    float scale = 1 / sqrtf(shape->d_k);
    int failed = 0;
    clear_filler(dq, q_starts[shape->sentences], shape->rows, keys);
    clear_filler(dkv, kv_starts[shape->sentences], shape->kv_rows, both);
#ifdef FP32
    if (shape->heads % LANES == 0)
        return attention_by_heads(NULL, dq, dkv, dout, q, kv, q_starts, kv_starts, shape);
#endif
#pragma omp parallel reduction(| : failed)
    {
        const Shape s = *shape;
        float *q_t = scratch(10 * size, &failed);
        float *q_rows = q_t + size, *do_t = q_rows + size, *do_rows = do_t + size;
        float *room = do_rows + size, *all_p = room + size, *all_ds = all_p + size;
        float *dq_t = all_ds + size, *dk = dq_t + size, *dv = dk + size;
#pragma omp for schedule(dynamic, 4)
        for (i64 b = 0; b < s.sentences; b++) {
            if (failed) continue;
            i64 n = q_starts[b + 1] - q_starts[b], m = kv_starts[b + 1] - kv_starts[b];
            i64 padded = whole_vectors(n);
            widen_row(q_rows, q + q_starts[b] * keys, n * keys);
            widen_row(do_rows, dout + q_starts[b] * values, n * values);
            AT(q_rows + n * keys) = AT(do_rows + n * values) = splat(0);
            transpose_in(q_t, q_rows, n, keys);
            transpose_in(do_t, do_rows, n, values);
            const float *rows = as_floats(room, kv + kv_starts[b] * both, m * both);
            for (i64 h = 0; h < s.heads; h++) {
                i64 at_k = h * s.d_k, at_v = h * s.d_v;
                for (i64 i = 0; i < n; i += LANES) {
                    Keys seen = keys_for(i, n, m, &s);
                    const float *k = rows + seen.first * both + at_k;
                    const float *v = rows + seen.first * both + keys + at_v;
                    i64 start = seen.first * padded + i, end = seen.count * padded;
                    float *p = all_p + start, *ds = all_ds + start;
                    weigh(p, q_t + at_k * padded + i, k, both, i, seen, n, m, &s);
                    dots(ds, padded, v, both, do_t + at_v * padded + i, seen.count, s.d_v);
                    vec mean = {0}; /* back through the softmax and the scale */
                    for (i64 j = 0; j < end; j += padded) mean += AT(p + j) * AT(ds + j);
                    for (i64 j = 0; j < end; j += padded)
                        AT(ds + j) = AT(p + j) * (AT(ds + j) - mean) * scale;
                    product(dq_t + at_k * padded + i, padded, k, 1, both, ds, padded, s.d_k,
                            seen.count);
                    for (i64 j = i; j < start; j += padded)
                        AT(all_p + j) = AT(all_ds + j) = splat(0);
                    for (i64 j = start + end; j < m * padded; j += padded)
                        AT(all_p + j) = AT(all_ds + j) = splat(0);
                }
                for (i64 d = at_k; d < at_k + s.d_k; d += LANES)
                    product(dk + d, dk_row, all_ds, padded, 1, q_rows + d, keys, m, n);
                for (i64 d = at_v; d < at_v + s.d_v; d += LANES)
                    product(dv + d, dv_row, all_p, padded, 1, do_rows + d, values, m, n);
            }
            transpose_out(dq + q_starts[b] * keys, room, dq_t, n, keys);
            for (i64 j = 0; j < m; j++) {
                narrow_row(dkv + (kv_starts[b] + j) * both, dk + j * dk_row, keys);
                narrow_row(dkv + (kv_starts[b] + j) * both + keys, dv + j * dv_row, values);
            }
        }
        free(q_t);
    }
    return failed;
}
