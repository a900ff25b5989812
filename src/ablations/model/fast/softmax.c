/* What training and search need of a row of logits, while that row is in the cache. */
#include "common.h"

/* Copies the logits into `row`, hides its overhang, and returns the largest. */
static inline float load_row(float *row, const real *logits, i64 vocab) {
    i64 padded = whole_vectors(vocab), c = 0;
    AT(row + padded - LANES) = splat(HIDDEN);
    widen_row(row, logits, vocab);
    vec tops = splat(HIDDEN);
    for (; c + 4 * LANES <= padded; c += 4 * LANES) /* a tree, for a shorter chain of waits */
        tops = larger(larger(larger(AT(row + c), AT(row + c + LANES)),
                             larger(AT(row + c + 2 * LANES), AT(row + c + 3 * LANES))), tops);
    for (; c < padded; c += LANES) tops = larger(AT(row + c), tops);
    float top = HIDDEN;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    return top;
}

/* Replaces `row` by e^(row - top) and returns its sum. */
static inline float exponentiate(float *row, float top, i64 vocab) {
    vec total = {0};
    for (i64 c = 0; c < vocab; c += LANES) total += AT(row + c) = exp_negative(AT(row + c) - top);
    return sum_lanes(total);
}

/* Writes each row's smoothed loss, and overwrites its logits with their gradient. */
int cross_entropy(float *losses, real *logits, const i64 *labels, i64 rows, i64 vocab, i64 ignored,
                  double smoothing) {
    float spread = smoothing / vocab, kept = 1 - smoothing;
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *row = scratch(vocab, &failed);
#pragma omp for
        for (i64 r = 0; r < rows; r++) {
            if (failed) continue;
            real *x = logits + r * vocab;
            i64 label = labels[r];
            if (label == ignored) {
                losses[r] = 0;
                memset(x, 0, vocab * sizeof(real));
                continue;
            }
            float top = load_row(row, x, vocab), right = row[label], sum = 0;
            float total = exponentiate(row, top, vocab), share = 1 / total;
#pragma omp simd reduction(+ : sum)
            for (i64 c = 0; c < vocab; c++) {
                sum += widen(x[c]);
                x[c] = narrow(row[c] * share - spread);
            }
            x[label] = narrow(row[label] * share - spread - kept);
            losses[r] = top + logf(total) - kept * right - spread * sum;
        }
        free(row);
    }
    return failed;
}

/* Each row's log-sum-exp, and its k largest logits from column `first` on, best first. */
int top_logits(float *log_totals, float *values, i64 *ids, const real *logits, i64 rows, i64 vocab,
               i64 first, i64 k) {
    int failed = 0;
#pragma omp parallel if (rows > 8) reduction(| : failed)
    {
        float *row = scratch(vocab, &failed);
#pragma omp for
        for (i64 r = 0; r < rows; r++) {
            if (failed) continue;
            float top = load_row(row, logits + r * vocab, vocab), *best = values + r * k;
            i64 *best_ids = ids + r * k;
            for (i64 i = 0; i < k; i++) best[i] = -INFINITY, best_ids[i] = first;
            for (i64 start = first; start < vocab; start += 64) {
                i64 end = smaller(start + 64, vocab);
                int promising = 0; /* most stretches hold nothing, and this check vectorises */
                float bar = best[k - 1];
                for (i64 c = start; c < end; c++) promising |= row[c] > bar;
                for (i64 c = start; promising && c < end; c++) {
                    if (!(row[c] > best[k - 1])) continue;
                    i64 i = k - 1;
                    for (; i > 0 && row[c] > best[i - 1]; i--)
                        best[i] = best[i - 1], best_ids[i] = best_ids[i - 1];
                    best[i] = row[c], best_ids[i] = c;
                }
            }
            log_totals[r] = top + logf(exponentiate(row, top, vocab));
        }
        free(row);
    }
    return failed;
}
