/* Matrix products in float for narrow layers, with the bias, ReLU and sums that go with them.
 *
 * A BLAS library copies both factors and clears the result first, which for a narrow layer takes a
 * fifth of the time. Here the tokens' rows are read where they lie. Each number of the result is
 * summed in one order, however many threads or other rows there are. */
#include "kernels.h"
#ifdef FP32

/* A block of the right factor is at most DEPTH deep, and its BLOCK numbers stay in the L2 cache. */
enum { DEPTH = 256, BLOCK = 32768 };

typedef struct {
    const float *at;
    i64 row, column; /* the strides, of which one is 1 */
} Matrix;

/* The result is a b + bias + addend, zeroed where it is negative if `relu`, and where `gate` is not
 * positive. `addend` and `gate` are laid out like it. Any of these pointers may be NULL. */
typedef struct {
    float *at;
    i64 row;
    const float *bias, *addend, *gate;
    i64 relu;
} Result;

static inline Matrix from(Matrix x, i64 row, i64 column) {
    return (Matrix){x.at + row * x.row + column * x.column, x.row, x.column};
}

/* Copies `depth` rows of up to PANEL columns end to end, with zeros for the columns that lack. */
static inline void pack(float *restrict panel, Matrix x, i64 depth, i64 columns) {
    if (columns < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
    if (x.column != 1)
        transpose(panel, PANEL, x.at, x.column, columns, depth);
    else if (columns < PANEL)
        for (i64 t = 0; t < depth; t++)
            memcpy(panel + t * PANEL, x.at + t * x.row, columns * sizeof(float));
    else
        for (i64 t = 0; t < depth; t++)
            for (int v = 0; v < PANEL; v += LANES)
                AT(panel + t * PANEL + v) = AT(x.at + t * x.row + v);
}

/* Writes a tile that the last column cuts short. */
__attribute__((noinline)) static void finish_edge(const Result *c, i64 offset, i64 first,
                                                  float sums[][PANEL], i64 rows, i64 columns) {
    for (i64 r = 0; r < rows; r++)
        for (i64 column = 0; column < columns; column++) {
            i64 place = offset + r * c->row + column;
            float sum = sums[r][column];
            if (c->bias) sum += c->bias[first + column];
            if (c->addend) sum += c->addend[place];
            c->at[place] = (c->relu && sum < 0) || (c->gate && c->gate[place] <= 0) ? 0 : sum;
        }
}

/* Multiplies some rows of `a` by every panel. They go to `offset`, in column `first`. */
INLINE void tiles(const Result *c, i64 offset, i64 first, Matrix a, const float *panels, int rows,
                  i64 depth, i64 columns) {
    for (i64 column = 0; column < columns; column += PANEL, offset += PANEL) {
        vec sums[ROWS][VECTORS];
        for (int r = 0; r < rows; r++) {
            __builtin_prefetch(c->at + offset + r * c->row, 1);
            if (c->gate) __builtin_prefetch(c->gate + offset + r * c->row);
            for (int v = 0; v < VECTORS; v++) sums[r][v] = splat(0);
        }
        const float *x = a.at;
        for (i64 t = 0; t < depth; t++, x += a.column, panels += PANEL) {
            __builtin_prefetch(panels + 8 * PANEL);
            vec y[VECTORS];
            for (int v = 0; v < VECTORS; v++) y[v] = AT(panels + v * LANES);
            for (int r = 0; r < rows; r++) {
                vec factor = splat(x[r * a.row]);
                for (int v = 0; v < VECTORS; v++) sums[r][v] += factor * y[v];
            }
        }
#define EACH for (int r = 0; r < rows; r++) for (int v = 0; v < VECTORS; v++)
#define PLACE (offset + r * c->row + v * LANES)
        if (column + PANEL <= columns) {
            if (c->bias) EACH sums[r][v] += AT(c->bias + first + column + v * LANES);
            if (c->addend) EACH sums[r][v] += AT(c->addend + PLACE);
            if (c->relu) EACH sums[r][v] = choose(sums[r][v] < 0, splat(0), sums[r][v]);
            if (c->gate) EACH sums[r][v] = choose(AT(c->gate + PLACE) <= 0, splat(0), sums[r][v]);
            float *to = c->at + offset;
            i64 stride = c->row;
            EACH AT(to + r * stride + v * LANES) = sums[r][v];
        } else {
            float rest[ROWS][PANEL];
            EACH AT(rest[r] + v * LANES) = sums[r][v];
            finish_edge(c, offset, first + column, rest, rows, columns - column);
        }
    }
}

/* Covers the rows with tiles of 6 and 5 where it can, as lower ones would wait for their sums. */
static void strip(const Result *c, i64 row, i64 first, Matrix a, const float *panels, i64 rows,
                  i64 depth, i64 columns) {
    for (i64 done = 0, height; done < rows; done += height) {
        i64 left = rows - done, offset = (row + done) * c->row + first;
        Matrix x = from(a, done, 0);
        if (left >= 6 && left != 10)
            tiles(c, offset, first, x, panels, height = 6, depth, columns);
        else if (left >= 5)
            tiles(c, offset, first, x, panels, height = 5, depth, columns);
        else if (left >= 2)
            tiles(c, offset, first, x, panels, height = 2, depth, columns);
        else
            tiles(c, offset, first, x, panels, height = 1, depth, columns);
    }
}

/* One thread's part of a product. */
static int multiply_part(Result c, Matrix a, Matrix b, Range down, Range across, i64 depth,
                         float *row_sums) {
    i64 top = down.start, bottom = down.end, left = across.start, right = across.end;
    int failed = 0;
    float *panels = scratch(BLOCK + DEPTH * PANEL, &failed);
    if (failed) return failed;
    float *own = panels + BLOCK;
    int is_transposed = a.column != 1 || row_sums;
    i64 step = is_transposed ? DEPTH / 2 : DEPTH; /* its copy shares the L1 cache with a panel */
    i64 width = BLOCK / smaller(depth ? depth : 1, step) / PANEL * PANEL;
    for (i64 t = 0; t == 0 || t < depth; t += step) {
        i64 deep = smaller(step, depth - t);
        Result part = c;
        if (t) part.bias = NULL, part.addend = c.at;
        if (t + deep < depth) part.relu = 0, part.gate = NULL;
        for (i64 first = left; first < right; first += width) {
            i64 columns = smaller(width, right - first);
            for (i64 j = 0; j < columns; j += PANEL)
                pack(panels + j * deep, from(b, t, first + j), deep, smaller(PANEL, columns - j));
            if (!is_transposed) {
                strip(&part, top, first, from(a, top, t), panels, bottom - top, deep, columns);
                continue;
            }
            for (i64 row = top; row < bottom; row += PANEL) {
                i64 rows = smaller(PANEL, bottom - row);
                pack(own, (Matrix){from(a, row, t).at, a.column, 1}, deep, rows);
                strip(&part, row, first, (Matrix){own, 1, PANEL}, panels, rows, deep, columns);
                if (!row_sums || first) continue;
                float sums[PANEL] = {0};
                for (i64 i = 0; i < deep; i++)
                    for (int v = 0; v < PANEL; v += LANES) AT(sums + v) += AT(own + i * PANEL + v);
                for (i64 r = 0; r < rows; r++)
                    row_sums[row + r] = sums[r] + (t ? row_sums[row + r] : 0);
            }
        }
    }
    free(panels);
    return 0;
}

/* Threads share out the longer side of the result. A transposed `a` can give its `row_sums` too. */
static int multiply(Result c, Matrix a, Matrix b, i64 rows, i64 columns, i64 depth,
                    float *row_sums) {
    int failed = 0;
#pragma omp parallel if (rows * columns * depth > 1 << 19) reduction(| : failed)
    {
        Range mine = own_range(rows < columns ? columns : rows, PANEL);
        Range all = {0, rows < columns ? rows : columns};
        if (mine.start < mine.end)
            failed = rows < columns ? multiply_part(c, a, b, all, mine, depth, row_sums)
                                    : multiply_part(c, a, b, mine, all, depth, row_sums);
    }
    return failed;
}

/* y = x weight^T + bias, or its ReLU. */
int linear_forward(float *y, const float *x, const float *weight, const float *bias, i64 rows,
                   i64 outputs, i64 inputs, i64 relu) {
    Result result = {y, outputs, .bias = bias, .relu = relu};
    Matrix a = {x, inputs, 1}, b = {weight, 1, inputs};
    return multiply(result, a, b, rows, outputs, inputs, NULL);
}

/* Lays out up to PANEL tokens for `by_tokens`. */
void pack_tokens(float *panel, const float *x, i64 tokens, i64 inputs) {
    pack(panel, (Matrix){x, 1, inputs}, inputs, tokens);
}

/* out[i][j] = weight[i] . x[j], for the PANEL tokens x of a panel. */
void by_tokens(float *out, const float *weight, const float *panel, i64 outputs, i64 inputs) {
    strip(&(Result){out, PANEL}, 0, 0, (Matrix){weight, inputs, 1}, panel, outputs, inputs, PANEL);
}

/* The gradients, with `dx_so_far` and `dweight_so_far` added if they are given. If `x` came from a
 * ReLU, `dx` is the gradient before that. */
int linear_backward(float *dx, float *dweight, float *dbias, const float *dx_so_far,
                    const float *dweight_so_far, const float *dy, const float *x,
                    const float *weight, i64 rows, i64 outputs, i64 inputs, i64 from_relu) {
    Result for_x = {dx, inputs, .addend = dx_so_far, .gate = from_relu ? x : NULL};
    Result for_weight = {dweight, inputs, .addend = dweight_so_far};
    Matrix by_rows = {dy, outputs, 1}, by_columns = {dy, 1, outputs};
    return multiply(for_x, by_rows, (Matrix){weight, inputs, 1}, rows, inputs, outputs, NULL)
         | multiply(for_weight, by_columns, (Matrix){x, inputs, 1}, outputs, inputs, rows, dbias);
}
#endif
