/* GELU and SiLU, alone or as the gate of a gated linear unit, and their gradients. */
#include "kernels.h"
#ifdef FP32

/* Each is x times a distribution function: the normal one or the logistic one. Returns that
 * function, and writes its density. The normal one is 7.1.26 of Abramowitz and Stegun (1964). */
static inline vec distribution(vec x, vec *density, int is_gelu) {
    vec size = larger(-x, x), tail;
    if (is_gelu) {
        vec bell = exp2_negative(x * x * (-LOG2_E / 2)), t = 1.0f / (1.0f + 0.231641888f * size);
        tail = bell * t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f
             + t * (-0.726576014f + t * 0.530702715f))));
        *density = bell * 0.398942280f;
    } else {
        vec power = exp2_negative(size * -LOG2_E);
        tail = power / (1.0f + power);
        *density = tail * (1.0f - tail);
    }
    return choose(x < 0, tail, 1.0f - tail);
}

static inline vec load(const float *from, i64 n) {
    if (n == LANES) return AT(from);
    vec x = {0};
    memcpy(&x, from, n * sizeof(float));
    return x;
}
static inline void store(float *to, vec x, i64 n) {
    if (n == LANES) AT(to) = x;
    else memcpy(to, &x, n * sizeof(float));
}

/* Writes the activation of x, or with `dout` the gradient of x. If a row of x is twice as wide as
 * the activation's, its second half multiplies the first. */
void activate(float *out, const float *dout, const float *x, i64 rows, i64 x_width, i64 width,
              int is_gelu) {
#pragma omp parallel for if (rows > 64)
    for (i64 row = 0; row < rows; row++)
        for (i64 c = 0; c < width; c += LANES) {
            i64 n = smaller(LANES, width - c), at = row * x_width + c;
            vec gate = load(x + at, n);
            vec value = x_width > width ? load(x + at + width, n) : splat(1);
            vec density, share = distribution(gate, &density, is_gelu);
            if (!dout) {
                store(out + row * width + c, gate * share * value, n);
                continue;
            }
            vec d = load(dout + row * width + c, n);
            store(out + at, d * value * (share + gate * density), n);
            if (x_width > width) store(out + at + width, d * gate * share, n);
        }
}
#endif
