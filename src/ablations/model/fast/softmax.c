/* What training and search need of a row of logits, while that row is in the cache. */
#include "kernels.h"

/* Copies the logits into `row`, hides its overhang, and returns the largest and their sum. */
static inline float load_row(float *row, float *sum, const real *logits, i64 vocab) {
    vec tops[4], sums[4];
    for (int v = 0; v < 4; v++) tops[v] = splat(HIDDEN), sums[v] = splat(0);
    AT(row + whole_vectors(vocab) - LANES) = splat(HIDDEN);
    const float *x = as_floats(row, logits, vocab);
    i64 c = 0;
    for (; c + 4 * LANES <= vocab; c += 4 * LANES)
        for (int v = 0; v < 4; v++) {
            vec next = AT(row + c + v * LANES) = AT(x + c + v * LANES);
            tops[v] = larger(next, tops[v]), sums[v] += next;
        }
    vec all = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    float top = HIDDEN;
    for (int lane = 0; lane < LANES; lane++) top = all[lane] > top ? all[lane] : top;
    *sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; c < vocab; c++) *sum += row[c] = x[c], top = x[c] > top ? x[c] : top;
    return top;
}

/* Replaces `row` by e^(row - top) and returns its sum. Meanwhile the `next` logits are fetched. */
static inline float exponentiate(float *row, float top, const real *next, i64 vocab) {
    vec total = {0};
    for (i64 c = 0; c < vocab; c += LANES) {
        __builtin_prefetch(next + c, 0, 2);
        total += AT(row + c) = exp2_negative((AT(row + c) - top) * LOG2_E);
    }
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
            float sum, top = load_row(row, &sum, x, vocab), right = row[label];
            float total = exponentiate(row, top, x + vocab, vocab), share = 1 / total;
#pragma omp simd
            for (i64 c = 0; c < vocab; c++) x[c] = narrow(row[c] * share - spread);
            x[label] = narrow(row[label] * share - spread - kept);
            losses[r] = top + logf(total) - kept * right - spread * sum;
        }
        free(row);
    }
    return failed;
}

#ifdef FP32
/* The same from the logits x weight^T, `chunk` rows at a time, with the gradients of both. */
int projected_loss(float *losses, float *dx, float *dweight, const float *x, const float *weight,
                   const i64 *labels, i64 rows, i64 vocab, i64 d_model, i64 chunk, i64 ignored,
                   double smoothing) {
    int failed = 0;
    float *logits = scratch(chunk * vocab, &failed);
    for (i64 row = 0; !failed && (row == 0 || row < rows); row += chunk) {
        i64 count = smaller(chunk, rows - row), at = row * d_model;
        failed = linear_forward(logits, x + at, weight, NULL, count, vocab, d_model, 0)
              || cross_entropy(losses + row, logits, labels + row, count, vocab, ignored, smoothing)
              || linear_backward(dx + at, dweight, NULL, NULL, row ? dweight : NULL, logits, x + at,
                                 weight, count, vocab, d_model, 0);
    }
    free(logits);
    return failed;
}
#endif

/* Puts a logit among the k best, which are sorted. Of equal ones the earlier stays ahead. */
static inline void offer(float *best, i64 *ids, i64 k, float logit, i64 id) {
    if (!(logit > best[k - 1])) return;
    i64 i = k - 1;
    for (; i > 0 && logit > best[i - 1]; i--) best[i] = best[i - 1], ids[i] = ids[i - 1];
    best[i] = logit, ids[i] = id;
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
            const real *x = logits + r * vocab;
            float sum, top = load_row(row, &sum, x, vocab), *best = values + r * k;
            i64 *best_ids = ids + r * k;
            for (i64 i = 0; i < k; i++) best[i] = -INFINITY, best_ids[i] = first;
            for (i64 start = first; start < vocab; start += 64) {
                i64 end = smaller(start + 64, vocab);
                int promising = 0; /* most stretches hold nothing, and this check vectorises */
                float bar = best[k - 1];
                for (i64 c = start; c < end; c++) promising |= row[c] > bar;
                for (i64 c = start; promising && c < end; c++) offer(best, best_ids, k, row[c], c);
            }
            log_totals[r] = top + logf(exponentiate(row, top, x + vocab, vocab));
        }
        free(row);
    }
    return failed;
}

#ifdef FP32
/* The same from the logits x weight^T, which never leave the L1 cache: a few pieces at a time, with
 * a token in each lane and a running softmax. k may be 0. */
int projected_top(float *log_totals, float *values, i64 *ids, const float *x, const float *weight,
                  i64 rows, i64 vocab, i64 d_model, i64 first, i64 k) {
    enum { PIECES = 10 * ROWS };
    int failed = 0;
    for (i64 i = 0; i < rows * k; i++) values[i] = -INFINITY, ids[i] = first;
#pragma omp parallel if (rows > PANEL) reduction(| : failed)
    {
        float *logits = scratch((PIECES + d_model) * PANEL, &failed);
        float *panel = logits + PIECES * PANEL;
#pragma omp for
        for (i64 row = 0; row < rows; row += PANEL) {
            if (failed) continue;
            i64 tokens = smaller(PANEL, rows - row);
            float tops[PANEL], totals[PANEL] = {0}, highest[PANEL];
            for (int t = 0; t < PANEL; t++) tops[t] = HIDDEN;
            pack_tokens(panel, x + row * d_model, tokens, d_model);
            for (i64 start = 0; start < vocab; start += PIECES) {
                i64 count = smaller(PIECES, vocab - start);
                by_tokens(logits, weight + start * d_model, panel, count, d_model);
                for (int t = 0; t < tokens; t += LANES) {
                    vec high = splat(HIDDEN), total = {0};
                    for (i64 i = 0; i < count; i++) high = larger(AT(logits + i * PANEL + t), high);
                    vec top = larger(AT(highest + t) = high, AT(tops + t));
                    for (i64 i = 0; i < count; i++)
                        total += exp2_negative((AT(logits + i * PANEL + t) - top) * LOG2_E);
                    vec shrink = exp2_negative((AT(tops + t) - top) * LOG2_E);
                    AT(totals + t) = AT(totals + t) * shrink + total, AT(tops + t) = top;
                }
                for (i64 t = 0, at = row * k; k && t < tokens; t++, at += k)
                    if (highest[t] > values[at + k - 1])
                        for (i64 i = start < first ? first - start : 0; i < count; i++)
                            offer(values + at, ids + at, k, logits[i * PANEL + t], start + i);
            }
            for (i64 t = 0; t < tokens; t++) log_totals[row + t] = tops[t] + logf(totals[t]);
        }
        free(logits);
    }
    return failed;
}
#endif
