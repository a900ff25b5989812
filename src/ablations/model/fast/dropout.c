/* Dropout by a mask that is given as 16 random bits an element, of whose values `dropped` drop it.
 * Without `bits` nothing is dropped. */
#include "kernels.h"

static inline float factor(const int16_t *bits, i64 i, int32_t dropped, float scale) {
    return !bits || bits[i] >= dropped - 32768 ? scale : 0.0f;
}

/* out = plus + Dropout(x). `plus` may be NULL, and `out` may be either input. */
int drop(float *out, const float *x, const float *plus, const int16_t *bits, i64 dropped, i64 n) {
    float scale = 65536.0 / (65536 - dropped);
#pragma omp parallel for if (n > 1 << 16)
    for (i64 start = 0; start < n; start += 4096) {
        i64 end = smaller(start + 4096, n);
#pragma omp simd
        for (i64 i = start; i < end; i++)
            out[i] = (plus ? plus[i] : 0) + x[i] * factor(bits, i, dropped, scale);
    }
    return 0;
}

/* Adds to `dtable` the gradient of Dropout(gain table[ids]). */
int embed_backward(float *dtable, const float *dout, const i64 *ids, i64 rows, i64 width,
                   double gain, const int16_t *bits, i64 dropped) {
    float scale = gain * 65536.0 / (65536 - dropped);
    for (i64 row = 0; row < rows; row++) {
        float *to = dtable + ids[row] * width;
#pragma omp simd
        for (i64 c = 0; c < width; c++)
            to[c] += dout[row * width + c] * factor(bits, row * width + c, dropped, scale);
    }
    return 0;
}
