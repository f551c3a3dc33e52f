/* Takes a uint8 mask through an image's warp by nearest neighbour, and writes it as int64.
 *
 * OpenCV's INTER_NEAREST takes the source pixel under an output pixel's corner. Its INTER_NEAREST_EXACT takes the one
 * under the centre, which it finds by adding up steps, with their rounding errors.
 */
#include <stdlib.h>

#include "kernels.h"

enum { WIDE = VECTOR / sizeof(int64_t), ROWS_AHEAD = 8 };

/* The source pixel of each kept one. */
static void find_nearest(const Axis *axis, bool centred, int32_t *found) {
    double length = (double)axis->length, scaled = (double)axis->scaled;
    double step = centred ? length / scaled : 1 / (scaled / length), centre = step / 2;
    for (int64_t i = 0; i < axis->first + axis->kept; i++, centre += step) {
        int64_t pixel = least((int64_t)(centred ? centre : (double)i * step), axis->length - 1);
        if (i >= axis->first) found[place_of(axis, i - axis->first) - axis->before] = (int32_t)pixel;
    }
}

static void fill_with(int64_t value, int64_t *out, int64_t count) {
    for (int64_t at = 0; at < count; at++) out[at] = value;
}

AVX2 static void widen(const uint8_t *row, int64_t count, int64_t *out, bool streaming) {
    int64_t at = 0;
    for (; at + WIDE <= count; at += WIDE) {
        int32_t four;
        memcpy(&four, row + at, sizeof four);
        store_vector(out + at, _mm256_cvtepu8_epi64(_mm_cvtsi32_si128(four)), streaming);
    }
    for (; at < count; at++) out[at] = row[at];
}

bool warp_mask(const Window *window, const Warp *warp, bool centred, int64_t fill, int64_t *out, bool streaming) {
    const Axis y = warp->y, x = warp->x;
    int64_t kept_rows = x.kept ? y.kept : 0, gathered = -1;
    int32_t *columns = malloc((size_t)(x.kept + y.kept) * sizeof(int32_t) + (size_t)x.kept + 1);
    if (!columns) return false;
    int32_t *rows = columns + x.kept;
    uint8_t *line = (uint8_t *)(rows + y.kept);
    find_nearest(&x, centred, columns);
    find_nearest(&y, centred, rows);

    fill_with(fill, out, y.before * x.size);
    fill_with(fill, out + (y.before + kept_rows) * x.size, (y.size - y.before - kept_rows) * x.size);
    for (int64_t row = 0; row < kept_rows; row++) {
        if (rows[row] != gathered) {
            const uint8_t *source = window->pixels + (gathered = rows[row]) * window->row_stride;
            prefetch_row(window->pixels + rows[least(row + ROWS_AHEAD, kept_rows - 1)] * window->row_stride, x.length);
            for (int64_t i = 0; i < x.kept; i++) line[i] = source[columns[i]];
        }
        int64_t *made = out + (y.before + row) * x.size, *kept = made + x.before;
        fill_with(fill, made, x.before);
        widen(line, x.kept, kept, can_stream(streaming, kept));
        fill_with(fill, kept + x.kept, x.size - x.before - x.kept);
    }
    free(columns);
    return true;
}
