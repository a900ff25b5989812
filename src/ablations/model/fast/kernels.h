/* The kernels that others call. Each is described where it is defined. */
#pragma once
#include "common.h"

typedef struct {
    i64 rows, kv_rows, sentences, heads, d_k, d_v;
    i64 before, after; /* query i sees the keys from i - before to i + after */
    i64 longest;
} Shape;

int attention_forward(real *out, const real *q, const real *kv, const int32_t *q_starts,
                      const int32_t *kv_starts, const Shape *s);
int attention_backward(real *dq, real *dkv, const real *dout, const real *q, const real *kv,
                       const int32_t *q_starts, const int32_t *kv_starts, const Shape *s);
int attention_by_heads(float *out, float *dq, float *dkv, const float *dout, const float *q,
                       const float *kv, const int32_t *q_starts, const int32_t *kv_starts,
                       const Shape *s);
int attention_to_rows(float *out, const float *q, const float *kv, const i64 *rows,
                      const i64 *sentence, const int32_t *starts, i64 interleaved, const Shape *s);
int transpose_each(float *x, i64 rows, i64 stride, i64 a, i64 b);

int add_norm_forward(float *out, float *normal, float *inverse_sd, const float *x, const real *y,
                     const float *gain, const float *bias, i64 rows, i64 width, double eps,
                     i64 centred, double p, i64 seed);
int add_norm_backward(float *dx, real *dy, float *dgain_total, float *dbias_total,
                      const float *dout, const float *normal, const float *inverse_sd,
                      const float *gain, i64 rows, i64 width, i64 centred, double p, i64 seed);
int drop(float *out, const float *x, const float *plus, const int16_t *bits, i64 dropped, i64 n);

/* A tile of ROWS x PANEL numbers of a product fills the registers. */
enum { ROWS = 6, VECTORS = LANES == 16 ? 4 : 2, PANEL = VECTORS * LANES };

void pack_tokens(float *panel, const float *x, i64 tokens, i64 inputs);
void by_tokens(float *out, const float *weight, const float *panel, i64 outputs, i64 inputs);
int linear_forward(float *y, const float *x, const float *weight, const float *bias, i64 rows,
                   i64 outputs, i64 inputs, i64 relu);
int linear_backward(float *dx, float *dweight, float *dbias, const float *dx_so_far,
                    const float *dweight_so_far, const float *dy, const float *x,
                    const float *weight, i64 rows, i64 outputs, i64 inputs, i64 from_relu);

/* The feed-forward network has only `in` and `out`. In attention, `in` makes the queries. */
typedef struct {
    float *gain, *shift, *in, *in_bias, *out, *out_bias, *key_value, *key_value_bias;
} Weights;

/* For each token, `counts` active units and their values, at the start of rows of d_ff. */
typedef struct {
    int32_t *counts, *units;
    float *values;
} Active;

int is_sparse(const float *h, i64 rows, i64 d_ff);
int sparse_forward(float *y, Active h, const float *weight, const float *bias, i64 rows,
                   i64 d_model, i64 d_ff);
int sparse_backward(float *dx, const Weights *dw, float *dh, const float *dx_so_far,
                    const float *dy, const float *x, Active h, const Weights *w, i64 rows,
                    i64 d_model, i64 d_ff);
void activate(float *out, const float *dout, const float *x, i64 rows, i64 x_width, i64 width,
              int is_gelu);

int rotate(real *out, const real *x, i64 rows, i64 width, const i64 *position, const float *table,
           i64 turned, i64 pairs, double direction);
