/* Equation 1 for decoding: one query a hypothesis, which reads its keys and values where they lie
 * in the cache. Scores are held as [key][head]. Rows are laid out as in attention.c. */
#include "common.h"

/* Query i attends to the m rows of kv that rows[i] lists. */
void attention_to_rows(float *out, const float *q, const float *kv, const i64 *rows, i64 queries,
                       i64 m, i64 heads, i64 d_k, i64 d_v) {
    i64 keys = heads * d_k, values = heads * d_v, padded = whole_vectors(heads);
    float scale = 1 / sqrtf(d_k);
#pragma omp parallel if (queries > 16)
    {
        float *p = memset(scratch(m * padded), 0, m * padded * sizeof(float));
#pragma omp for
        for (i64 i = 0; i < queries; i++) {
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
}
