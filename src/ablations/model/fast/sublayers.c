/* Whole sub-layers in float, one after another, each with its dropout, residual connection and
 * norm: `Residual` around `FeedForward`, `SelfAttention` or `CrossAttention`, and the gradients. */
#include "kernels.h"
#ifdef FP32

enum { FEED_FORWARD, SELF_ATTENTION, CROSS_ATTENTION };
enum { RELU, GELU, SILU };

/* sublayers.py has the same fields, in this structure and the next. */
typedef struct {
    i64 kind, pre_norm, centred;
    double eps, p;
    i64 seed, dropped;       /* dropout takes a seed with post-norm, and a mask with pre-norm */
    i64 in_width, out_width; /* what `in` gives and what `out` takes */
    i64 activation;          /* it is gated if those two widths differ */
    i64 heads, before, after;
    const int16_t *mask;
    const float *rotations; /* the table of rotate.c, or NULL */
    float *cached;          /* in beam search, the keys and values */
} Sublayer;

typedef struct {
    i64 rows, d_model, sentences, longest, memory_rows;
    i64 step, keys, newest; /* of beam search, whose new keys go to the rows from `newest` on */
    const int32_t *starts;
    const i64 *sentence, *position;
    const float *memory;
    const int32_t *memory_starts;
    const i64 *key_rows; /* in beam search, the `keys` rows of the cache that each query sees */
} Batch;

/* What the backward pass needs of the forward one. `inner` is q, or the activation's input. */
typedef struct {
    float *normal, *inverse_sd, *normed, *inner, *kv, *hidden, *result;
    float *is_sparse; /* if so, `hidden` has become the `active` lists */
    Active active;
    i64 size;
} Kept;

static float *take(float *room, i64 *used, i64 floats) {
    float *start = room ? room + *used : NULL;
    *used += (floats + 15) / 16 * 16;
    return start;
}

static i64 key_rows(const Sublayer *s, const Batch *b) {
    return s->kind == CROSS_ATTENTION ? b->memory_rows : s->kind == SELF_ATTENTION ? b->rows : 0;
}

static int is_relu(const Sublayer *s) { return s->kind == FEED_FORWARD && s->activation == RELU; }

static Kept lay_out(float *room, const Sublayer *s, const Batch *b) {
    Kept k = {0};
    k.result = take(room, &k.size, b->rows * b->d_model);
    k.normal = take(room, &k.size, b->rows * b->d_model);
    k.inverse_sd = take(room, &k.size, b->rows);
    k.normed = take(room, &k.size, s->pre_norm * b->rows * b->d_model);
    k.inner = take(room, &k.size, b->rows * s->in_width);
    k.kv = take(room, &k.size, s->cached ? 0 : key_rows(s, b) * (s->in_width + s->out_width));
    k.hidden = take(room, &k.size, b->rows * s->out_width);
    k.is_sparse = take(room, &k.size, 1);
    if (is_relu(s)) { /* it works in place, which leaves room for the units' numbers */
        k.active = (Active){(int32_t *)take(room, &k.size, b->rows), (int32_t *)k.hidden, k.inner};
        k.hidden = k.inner;
    }
    return k;
}

/* The floats that the sub-layers keep in all, or else that the largest one needs. */
int sublayers_room(i64 *total, const Sublayer *s, i64 count, const Batch *b, i64 keeps) {
    *total = 0;
    for (i64 i = 0; i < count; i++) {
        i64 size = lay_out(NULL, s + i, b).size;
        *total = keeps ? *total + size : *total < size ? size : *total;
    }
    return 0;
}

static int turn(float *q, float *kv, const Sublayer *s, const Batch *b, double direction) {
    i64 keys = s->in_width, both = keys + s->out_width, pairs = keys / s->heads / 2;
    return s->rotations
        && (rotate(q, q, b->rows, keys, b->position, s->rotations, keys, pairs, direction)
            || rotate(kv, kv, b->rows, both, b->position, s->rotations, keys, pairs, direction));
}

static Shape shape_of(const Sublayer *s, const Batch *b) {
    return (Shape){b->rows, key_rows(s, b), b->sentences, s->heads, s->in_width / s->heads,
                   s->out_width / s->heads, s->before, s->after, b->longest};
}

/* Where the heads fill whole vectors, the cache holds them interleaved. */
static int attend_to_cache(Kept k, float *kv, i64 new_rows, const Sublayer *s, const Batch *b) {
    Shape shape = shape_of(s, b);
    i64 heads = s->heads, keys = s->in_width, values = s->out_width, interleaved = heads % 8 == 0;
    int is_self = s->kind == SELF_ATTENTION;
    if (is_self) shape.longest = b->keys;
    return (interleaved
            && (transpose_each(k.inner, b->rows, keys, heads, shape.d_k)
                || transpose_each(kv, new_rows, keys + values, heads, shape.d_k)
                || transpose_each(kv + keys, new_rows, keys + values, heads, shape.d_v)))
        || attention_to_rows(k.hidden, k.inner, s->cached, b->key_rows,
                             is_self ? NULL : b->sentence, b->memory_starts, interleaved, &shape)
        || (interleaved && transpose_each(k.hidden, b->rows, values, shape.d_v, heads));
}

static int attend(Kept k, const float *x, const Sublayer *s, const Weights *w, const Batch *b) {
    Shape shape = shape_of(s, b);
    int is_self = s->kind == SELF_ATTENTION;
    i64 both = s->in_width + s->out_width;
    i64 new_rows = s->cached && !is_self && b->step ? 0 : shape.kv_rows;
    float *kv = s->cached ? s->cached + is_self * b->newest * both : k.kv;
    if (new_rows && linear_forward(kv, is_self ? x : b->memory, w->key_value, w->key_value_bias,
                                   new_rows, both, b->d_model, 0))
        return 1;
    if (turn(k.inner, kv, s, b, 1)) return 1;
    if (s->cached) return attend_to_cache(k, kv, new_rows, s, b);
    return attention_forward(k.hidden, k.inner, kv, b->starts,
                             is_self ? b->starts : b->memory_starts, &shape);
}

/* `result` may be `x`. */
static int forward(float *result, Kept k, const float *x, const Sublayer *s, const Weights *w,
                   const Batch *b) {
    i64 rows = b->rows, d_model = b->d_model;
    const float *input = s->pre_norm ? k.normed : x;
    if (s->pre_norm)
        add_norm_forward(k.normed, k.normal, k.inverse_sd, x, NULL, w->gain, w->shift, rows,
                         d_model, s->eps, s->centred, 0, 0);
    if (linear_forward(k.inner, input, w->in, w->in_bias, rows, s->in_width, d_model, is_relu(s)))
        return 1;
    if (s->kind != FEED_FORWARD && attend(k, input, s, w, b)) return 1;
    if (s->kind == FEED_FORWARD && !is_relu(s))
        activate(k.hidden, NULL, k.inner, rows, s->in_width, s->out_width, s->activation == GELU);
    float *y = k.result;
    *k.is_sparse = is_relu(s) && is_sparse(k.hidden, rows, s->out_width);
    if (*k.is_sparse
            ? sparse_forward(y, k.active, w->out, w->out_bias, rows, d_model, s->out_width)
            : linear_forward(y, k.hidden, w->out, w->out_bias, rows, d_model, s->out_width, 0))
        return 1;
    if (s->pre_norm) return drop(result, y, x, s->mask, s->dropped, rows * d_model);
    return add_norm_forward(result, k.normal, k.inverse_sd, x, y, w->gain, w->shift, rows, d_model,
                            s->eps, s->centred, s->p, s->seed);
}

/* Unless it `keeps` what the gradients need, every sub-layer uses the same room. */
int sublayers_forward(float *out, float *room, const float *x, const Sublayer *s, const Weights *w,
                      i64 count, const Batch *b, i64 keeps) {
    for (i64 i = 0; i < count; i++) {
        Kept k = lay_out(room, s + i, b);
        float *result = keeps && i + 1 < count ? k.result : out;
        if (forward(result, k, x, s + i, w + i, b)) return 1;
        x = result, room += keeps * k.size;
    }
    return 0;
}

/* From the gradient of y, which is in `d.result`, to those of the weights, x and the memory. */
static int inner_backward(float *dx, const float *dx_so_far, float *dmemory, const Weights *dw,
                          Kept d, Kept k, const float *x, const Sublayer *s, const Weights *w,
                          const Batch *b) {
    i64 rows = b->rows, d_model = b->d_model;
    if (*k.is_sparse)
        return sparse_backward(dx, dw, d.inner, dx_so_far, d.result, x, k.active, w, rows, d_model,
                             s->out_width);
    if (linear_backward(d.hidden, dw->out, dw->out_bias, NULL, NULL, d.result, k.hidden, w->out,
                        rows, d_model, s->out_width, is_relu(s)))
        return 1;
    int is_self = s->kind == SELF_ATTENTION;
    if (s->kind == FEED_FORWARD) {
        int is_gelu = s->activation == GELU;
        if (!is_relu(s))
            activate(d.inner, d.hidden, k.inner, rows, s->in_width, s->out_width, is_gelu);
    } else {
        Shape shape = shape_of(s, b);
        if (attention_backward(d.inner, d.kv, d.hidden, k.inner, k.kv, b->starts,
                               is_self ? b->starts : b->memory_starts, &shape)
            || turn(d.inner, d.kv, s, b, -1))
            return 1;
    }
    if (linear_backward(dx, dw->in, dw->in_bias, dx_so_far, NULL, d.inner, x, w->in, rows,
                        s->in_width, d_model, 0))
        return 1;
    float *dsource = is_self ? dx : dmemory;
    return s->kind != FEED_FORWARD
        && linear_backward(dsource, dw->key_value, dw->key_value_bias, dsource, NULL, d.kv,
                           is_self ? x : b->memory, w->key_value, key_rows(s, b),
                           s->in_width + s->out_width, d_model, 0);
}

/* Turns `dx` from the gradient of the result into that of `x`. `d` is laid out like `k`. */
static int backward(float *dx, float *dmemory, const Weights *dw, Kept d, Kept k, const float *x,
                    const Sublayer *s, const Weights *w, const Batch *b) {
    i64 rows = b->rows, d_model = b->d_model;
    if (!s->pre_norm)
        return add_norm_backward(dx, d.result, dw->gain, dw->shift, dx, k.normal, k.inverse_sd,
                                 w->gain, rows, d_model, s->centred, s->p, s->seed)
            || inner_backward(dx, dx, dmemory, dw, d, k, x, s, w, b);
    return drop(d.result, dx, NULL, s->mask, s->dropped, rows * d_model)
        || inner_backward(d.normed, NULL, dmemory, dw, d, k, k.normed, s, w, b)
        || add_norm_backward(d.normed, NULL, dw->gain, dw->shift, d.normed, k.normal, k.inverse_sd,
                             w->gain, rows, d_model, s->centred, 0, 0)
        || drop(dx, d.normed, dx, NULL, 0, rows * d_model);
}

/* `dx` comes as the gradient of the last result, and `dmemory` as zeros. */
int sublayers_backward(float *dx, float *dmemory, const Weights *dw, float *spare, float *room,
                       const float *x, const Sublayer *s, const Weights *w, i64 count,
                       const Batch *b) {
    Kept kept[count];
    for (i64 i = 0; i < count; room += kept[i++].size) kept[i] = lay_out(room, s + i, b);
    for (i64 i = count - 1; i >= 0; i--) {
        const float *input = i ? kept[i - 1].result : x;
        Kept d = lay_out(spare, s + i, b);
        if (backward(dx, dmemory, dw + i, d, kept[i], input, s + i, w + i, b)) return 1;
    }
    return 0;
}
#endif
