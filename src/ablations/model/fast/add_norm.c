/* Norm(x + Dropout(y)) in one pass: LayerNorm if `centred`, and otherwise RMSNorm. `y` and `bias`
 * may be NULL, and a result may take the place of an input. The mask is a hash of the seed and the
 * position, so the backward pass makes it again instead of storing it. */
#include "kernels.h"

static inline uint32_t row_key(uint64_t seed, uint64_t row) { /* SplitMix64 */
    uint64_t z = seed + row * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (z ^ z >> 31) >> 32;
}

/* What dropout multiplies one element by: 0, or `scale` = 1 / (1 - p). */
static inline float mask(uint32_t key, uint32_t column, int32_t threshold, float scale) {
    uint32_t z = key + column * 0x9e3779b9u; /* MurmurHash3's finaliser */
    z = (z ^ z >> 16) * 0x85ebca6bu;
    z = (z ^ z >> 13) * 0xc2b2ae35u;
    return (int32_t)(z >> 8) >= threshold ? scale : 0.0f;
}

int add_norm_forward(float *out, float *normal, float *inverse_sd, const float *x, const real *y,
                     const float *gain, const float *bias, i64 rows, i64 width, double eps,
                     i64 centred, double p, i64 seed) {
    int32_t threshold = p * (1 << 24);
    float scale = 1 / (1 - p);
#pragma omp parallel for if (rows > 64)
    for (i64 row = 0; row < rows; row++) {
        i64 at = row * width;
        uint32_t key = row_key(seed, row);
        float *z = normal + at, mean = 0, variance = 0;
        if (y) {
#pragma omp simd reduction(+ : mean)
            for (int c = 0; c < (int)width; c++) {
                z[c] = x[at + c] + widen(y[at + c]) * mask(key, c, threshold, scale);
                mean += z[c];
            }
        } else {
#pragma omp simd reduction(+ : mean)
            for (i64 c = 0; c < width; c++) mean += z[c] = x[at + c];
        }
        mean = centred ? mean / width : 0;
#pragma omp simd reduction(+ : variance)
        for (i64 c = 0; c < width; c++) variance += (z[c] - mean) * (z[c] - mean);
        float inverse = inverse_sd[row] = 1 / sqrtf(variance / width + (float)eps);
#pragma omp simd
        for (i64 c = 0; c < width; c++) {
            z[c] = (z[c] - mean) * inverse;
            out[at + c] = z[c] * gain[c] + (bias ? bias[c] : 0);
        }
    }
    return 0;
}

/* The gradients of the gain and the bias are summed by blocks of rows, whatever the threads. */
int add_norm_backward(float *dx, real *dy, float *dgain_total, float *dbias_total,
                      const float *dout, const float *normal, const float *inverse_sd,
                      const float *gain, i64 rows, i64 width, i64 centred, double p, i64 seed) {
    i64 blocks = rows / 64 + 1;
    float *partial = calloc(2 * blocks * width, sizeof(float));
    if (!partial) return 1;
    int32_t threshold = p * (1 << 24);
    float scale = 1 / (1 - p);
#pragma omp parallel for
    for (i64 block = 0; block < blocks; block++) {
        float *dgain = partial + 2 * block * width, *dbias = dgain + width;
        for (i64 row = rows * block / blocks; row < rows * (block + 1) / blocks; row++) {
            i64 at = row * width;
            uint32_t key = row_key(seed, row);
            const float *z = normal + at, *d = dout + at;
            float mean = 0, slope = 0, inverse = inverse_sd[row];
#pragma omp simd reduction(+ : mean, slope)
            for (i64 c = 0; c < width; c++) {
                dgain[c] += d[c] * z[c];
                dbias[c] += d[c];
                mean += d[c] * gain[c];
                slope += d[c] * gain[c] * z[c];
            }
            mean = centred ? mean / width : 0;
            slope /= width;
#pragma omp simd
            for (i64 c = 0; c < width; c++)
                dx[at + c] = (d[c] * gain[c] - mean - z[c] * slope) * inverse;
            if (!dy) continue;
#pragma omp simd
            for (int c = 0; c < (int)width; c++)
                dy[at + c] = narrow(dx[at + c] * mask(key, c, threshold, scale));
        }
    }
    for (i64 block = 1; block < blocks; block++)
        for (i64 c = 0; c < 2 * width; c++) partial[c] += partial[2 * block * width + c];
    memcpy(dgain_total, partial, width * sizeof(float));
    if (dbias_total) memcpy(dbias_total, partial + width, width * sizeof(float));
    free(partial);
    return 0;
}
