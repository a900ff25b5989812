/* Rotary positions in the first `turned` columns of each row; the others are copied. `table` has,
 * for each position and column, the weights of the column itself and of those `pairs` before and
 * after it. A `direction` of -1 turns back. `out` may be `x`. */
#include "kernels.h"

int rotate(real *out, const real *x, i64 rows, i64 width, const i64 *position, const float *table,
           i64 turned, i64 pairs, double direction) {
    int failed = 0;
    float sign = direction;
#pragma omp parallel if (rows > 64)
    {
        float *room = scratch(turned + 2 * pairs, &failed);
        if (room) memset(room, 0, (turned + 2 * pairs) * sizeof(float));
#pragma omp for
        for (i64 row = 0; row < rows; row++) {
            if (!room) continue;
            const float *own = table + 3 * turned * position[row];
            const float *before = own + turned, *after = before + turned;
            float *z = room + pairs;
            real *to = out + row * width;
            widen_row(z, x + row * width, turned);
#pragma omp simd
            for (i64 c = 0; c < turned; c++)
                to[c] = narrow(own[c] * z[c]
                               + sign * (before[c] * z[c - pairs] + after[c] * z[c + pairs]));
            if (out != x)
                memcpy(to + turned, x + row * width + turned, (width - turned) * sizeof(real));
        }
        free(room);
    }
    return failed;
}
