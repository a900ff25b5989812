/* The products after a ReLU, and their gradients, over the active units alone.
 *
 * Within a few hundred steps of training, nearly nine units in ten are zero for any one token. Their
 * terms add nothing to any sum, so leaving them out changes results by rounding at most. */
#include "kernels.h"
#ifdef FP32

#ifdef __AVX2__
static uint8_t set_bits[256][8]; /* the places of the ones in each byte */
__attribute__((constructor)) static void list_set_bits(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0, n = 0; bit < 8; bit++)
            if (byte >> bit & 1) set_bits[byte][n++] = bit;
}
#endif

/* Lists the units that are positive or NaN, moves their values to the front, and counts them. */
static inline int32_t keep_active(int32_t *units, float *values, i64 width) {
    int32_t count = 0, unit = 0;
#ifdef __AVX2__
    for (; unit + 8 <= width; unit += 8) {
        __m256 x = _mm256_loadu_ps(values + unit);
        int active = _mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_setzero_ps(), _CMP_NLE_UQ));
        __m256i places = _mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i *)set_bits[active]));
        _mm256_storeu_ps(values + count, _mm256_permutevar8x32_ps(x, places));
        _mm256_storeu_si256((__m256i *)(units + count),
                            _mm256_add_epi32(places, _mm256_set1_epi32(unit)));
        count += __builtin_popcount(active);
    }
#endif
    for (; unit < width; unit++)
        if (!(values[unit] <= 0)) units[count] = unit, values[count++] = values[unit];
    return count;
}

INLINE void combine_vectors(float *out, const float *start, const float *table, i64 width,
                            const int32_t *rows, const float *factors, i64 count, int vectors) {
    vec sums[8];
    for (int v = 0; v < vectors; v++) sums[v] = splat(0);
    for (i64 i = 0; i < count; i++) {
        const float *row = table + rows[i] * width;
        vec factor = splat(factors[i]);
        for (int v = 0; v < vectors; v++) sums[v] += factor * AT(row + v * LANES);
    }
    if (start)
        for (int v = 0; v < vectors; v++) sums[v] += AT(start + v * LANES);
    for (int v = 0; v < vectors; v++) AT(out + v * LANES) = sums[v];
}

/* out = start + the sum over i of factors[i] * table[rows[i]]. `start` may be NULL, or `out`. */
static void combine(float *out, const float *start, const float *table, i64 width,
                    const int32_t *rows, const float *factors, i64 count) {
    i64 c = 0;
#define WHILE_THERE_ARE(vectors)                                                                   \
    for (; c + vectors * LANES <= width; c += vectors * LANES)                                     \
        combine_vectors(out + c, start ? start + c : NULL, table + c, width, rows, factors, count, \
                        vectors)
    WHILE_THERE_ARE(8);
    WHILE_THERE_ARE(4);
    WHILE_THERE_ARE(1);
    for (; c < width; c++) {
        float sum = 0;
        for (i64 i = 0; i < count; i++) sum += factors[i] * table[rows[i] * width + c];
        out[c] = sum + (start ? start[c] : 0);
    }
}

/* out[i] = x . table[rows[i]], four at a time. */
static inline void row_dots(float *out, const float *x, const float *table, i64 width,
                        const int32_t *rows, i64 count) {
    for (i64 i = 0; i < count; i += 4) {
        const float *row[4];
        vec sums[4];
        for (int r = 0; r < 4; r++)
            row[r] = table + rows[smaller(i + r, count - 1)] * width, sums[r] = splat(0);
        i64 c = 0;
        for (; c + LANES <= width; c += LANES)
            for (int r = 0; r < 4; r++) sums[r] += AT(x + c) * AT(row[r] + c);
        for (int r = 0; r < 4; r++) {
            float sum = sum_lanes(sums[r]);
            for (i64 rest = c; rest < width; rest++) sum += x[rest] * row[r][rest];
            out[smaller(i + r, count - 1)] = sum;
        }
    }
}

/* Whether few enough units are active for the lists to pay, judged by every 16th token. */
int is_sparse(const float *h, i64 rows, i64 d_ff) {
    i64 active = 0, seen = 0;
    for (i64 row = 0; row < rows; row += 16, seen += d_ff)
        for (i64 unit = 0; unit < d_ff; unit++) active += h[row * d_ff + unit] > 0;
    return 4 * active < seen;
}

/* y = ReLU(h) weight^T + bias. `h.values` comes as h, and the lists are made here. */
int sparse_forward(float *y, Active h, const float *weight, const float *bias, i64 rows,
                   i64 d_model, i64 d_ff) {
    int failed = 0;
    float *by_unit = scratch(d_ff * d_model, &failed);
    if (failed) return failed;
    transpose(by_unit, d_model, weight, d_ff, d_model, d_ff);
#pragma omp parallel for if (rows > 64)
    for (i64 row = 0; row < rows; row++) {
        int32_t *units = h.units + row * d_ff;
        float *values = h.values + row * d_ff;
        h.counts[row] = keep_active(units, values, d_ff);
        combine(y + row * d_model, bias, by_unit, d_model, units, values, h.counts[row]);
    }
    free(by_unit);
    return 0;
}

static inline void prefetch_row(const void *lists, i64 row, i64 d_ff) {
    for (int line = 0; line < 3; line++)
        __builtin_prefetch((const float *)lists + row * d_ff + 16 * line);
}

/* The gradients of y = ReLU(x in^T + in_bias) out^T + out_bias. `dh` is room for rows x d_ff. The
 * weights' gradients are summed by unit, over as many tokens at a time as fit the L2 cache. */
int sparse_backward(float *dx, const Weights *dw, float *dh, const float *dx_so_far,
                    const float *dy, const float *x, Active h, const Weights *w, i64 rows,
                    i64 d_model, i64 d_ff) {
    i64 size = d_ff * d_model, chunk = 16384 / d_model + 1, list = chunk + 15;
    int failed = 0;
    float *by_unit = scratch(2 * size + 3 * d_ff * list + d_ff, &failed);
    if (failed) return failed;
    float *dby_unit = by_unit + size, *values = dby_unit + size, *dvalues = values + d_ff * list;
    int32_t *tokens = (int32_t *)(dvalues + d_ff * list), *counts = tokens + d_ff * list;
    transpose(by_unit, d_model, w->out, d_ff, d_model, d_ff);
    memset(dby_unit, 0, size * sizeof(float));
    memset(dw->in, 0, size * sizeof(float));
    if (dw->in_bias) memset(dw->in_bias, 0, d_ff * sizeof(float));
    if (dw->out_bias) memset(dw->out_bias, 0, d_model * sizeof(float));
#pragma omp parallel
    {
#pragma omp for
        for (i64 row = 0; row < rows; row++) {
            const int32_t *units = h.units + row * d_ff;
            i64 at = row * d_model;
            prefetch_row(h.units, row + 2, d_ff), prefetch_row(dh, row + 2, d_ff);
            row_dots(dh + row * d_ff, dy + at, by_unit, d_model, units, h.counts[row]);
            combine(dx + at, dx_so_far ? dx_so_far + at : NULL, w->in, d_model, units,
                    dh + row * d_ff, h.counts[row]);
        }
        Range mine = own_range(d_ff, 16);
        for (i64 first = 0; first < rows; first += chunk) {
            i64 end = smaller(first + chunk, rows);
            for (i64 unit = mine.start; unit < mine.end; unit++) counts[unit] = 0;
            for (i64 row = first; row < end; row++) {
                prefetch_row(h.units, row + 2, d_ff), prefetch_row(h.values, row + 2, d_ff);
                prefetch_row(dh, row + 2, d_ff);
                for (i64 i = row * d_ff, last = i + h.counts[row]; i < last; i++) {
                    i64 unit = h.units[i];
                    if (unit < mine.start || unit >= mine.end) continue;
                    i64 to = unit * list + counts[unit]++;
                    tokens[to] = row, values[to] = h.values[i], dvalues[to] = dh[i];
                }
            }
            for (i64 unit = mine.start; unit < mine.end; unit++) {
                i64 at = unit * list, count = counts[unit];
                float *dout = dby_unit + unit * d_model, *din = dw->in + unit * d_model, sum = 0;
                if (!count) continue;
                combine(dout, dout, dy, d_model, tokens + at, values + at, count);
                combine(din, din, x, d_model, tokens + at, dvalues + at, count);
#pragma omp simd reduction(+ : sum)
                for (i64 i = 0; i < count; i++) sum += dvalues[at + i];
                if (dw->in_bias) dw->in_bias[unit] += sum;
            }
        }
    }
    transpose(dw->out, d_ff, dby_unit, d_model, d_ff, d_model);
    for (i64 row = 0; dw->out_bias && row < rows; row++)
        for (i64 c = 0; c < d_model; c++) dw->out_bias[c] += dy[row * d_model + c];
    free(by_unit);
    return 0;
}
#endif
