/* Equation 1 in beam search, where a sentence has too few queries to fill a vector. Scores are held
 * as [key][head]. */
#include "kernels.h"
#ifdef FP32

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
#define EIGHT(pointer) (*(eight *)(pointer))

/* Turns the matrix at the start of each row from [a][b] to [b][a]. */
int transpose_each(float *x, i64 rows, i64 stride, i64 a, i64 b) {
    int failed = 0;
    float *room = scratch(a * b, &failed);
    for (i64 row = 0; room && row < rows; row++) {
        transpose(room, a, x + row * stride, b, a, b);
        memcpy(x + row * stride, room, a * b * sizeof(float));
    }
    free(room);
    return failed;
}

/* Rows are [d][head], so that a vector spans eight heads and no sum goes across its lanes. */
static void across_heads(float *out, float *p, const float *q, const float **keys, i64 m,
                         const Shape *s) {
    i64 heads = s->heads, width = heads * s->d_k, padded = whole_vectors(heads);
    for (i64 j = 0; j < m; j++)
        for (i64 h = 0; h < heads; h += 8) {
            eight sum = {0};
            for (i64 c = h; c < width; c += heads) sum += EIGHT(q + c) * EIGHT(keys[j] + c);
            EIGHT(p + j * padded + h) = sum;
        }
    for (i64 h = 0; h < heads; h += LANES) softmax_down(p + h, padded, m, 1 / sqrtf(s->d_k));
    for (i64 h = 0; h < heads; h += 8)
        for (i64 d = 0; d < s->d_v; d += 4) {
            eight sums[4] = {0};
            i64 at[4];
            for (int r = 0; r < 4; r++) at[r] = smaller(d + r, s->d_v - 1) * heads + h;
            for (i64 j = 0; j < m; j++)
                for (int r = 0; r < 4; r++)
                    sums[r] += EIGHT(p + j * padded + h) * EIGHT(keys[j] + width + at[r]);
            for (int r = 0; r < 4; r++) EIGHT(out + at[r]) = sums[r];
        }
}

/* Rows are [head][d]. */
static void head_by_head(float *out, float *p, const float *q, const float **keys, i64 m,
                         const Shape *s) {
    i64 heads = s->heads, d_k = s->d_k, d_v = s->d_v, padded = whole_vectors(heads);
    for (i64 j = 0; j < m; j++) {
        const float *query = q, *k = keys[j];
        for (i64 h = 0; h < heads; h++, query += d_k, k += d_k) {
            vec sums = {0};
            i64 d = 0;
            for (; d + LANES <= d_k; d += LANES) sums += AT(query + d) * AT(k + d);
            float score = d ? sum_lanes(sums) : 0;
            for (; d < d_k; d++) score += query[d] * k[d];
            p[j * padded + h] = score;
        }
    }
    for (i64 h = 0; h < heads; h += LANES) softmax_down(p + h, padded, m, 1 / sqrtf(d_k));
    for (i64 h = 0; h < heads; h++) {
        i64 d = h * d_v, end = d + d_v;
        for (; d + LANES <= end; d += LANES) {
            vec sums = {0};
            for (i64 j = 0; j < m; j++) sums += p[j * padded + h] * AT(keys[j] + heads * d_k + d);
            AT(out + d) = sums;
        }
        for (; d < end; d++) {
            float sum = 0;
            for (i64 j = 0; j < m; j++) sum += p[j * padded + h] * keys[j][heads * d_k + d];
            out[d] = sum;
        }
    }
}

/* Query i attends to the `longest` rows of kv that rows[i] lists, where they lie in the cache. Or,
 * given the `sentence` of each query, to that sentence's rows. `interleaved` rows are [d][head]. */
int attention_to_rows(float *out, const float *q, const float *kv, const i64 *rows,
                      const i64 *sentence, const int32_t *starts, i64 interleaved, const Shape *s) {
    i64 width = s->heads * s->d_k, values = s->heads * s->d_v, most = s->longest;
    int failed = 0;
#pragma omp parallel if (s->rows > 16) reduction(| : failed)
    {
        float *p = scratch(most * whole_vectors(s->heads), &failed);
        const float **keys = (const float **)scratch(2 * most, &failed);
        if (p) memset(p, 0, most * whole_vectors(s->heads) * sizeof(float));
#pragma omp for
        for (i64 i = 0; i < s->rows; i++) {
            if (failed) continue;
            i64 first = sentence ? starts[sentence[i]] : 0;
            i64 m = sentence ? starts[sentence[i] + 1] - first : most;
            for (i64 j = 0; j < m; j++)
                keys[j] = kv + (sentence ? first + j : rows[i * most + j]) * (width + values);
            if (interleaved) across_heads(out + i * values, p, q + i * width, keys, m, s);
            else head_by_head(out + i * values, p, q + i * width, keys, m, s);
        }
        free(p), free(keys);
    }
    return failed;
}
#endif
