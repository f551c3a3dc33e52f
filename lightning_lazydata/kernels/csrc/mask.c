/* Takes a uint8 mask through an image's warp by nearest neighbour, and writes it as uint8 or int64.
 *
 * OpenCV's INTER_NEAREST takes the source pixel under an output pixel's corner. Its INTER_NEAREST_EXACT takes the one
 * under the centre, which it finds by adding up steps, with their rounding errors. torch takes the one under the
 * corner, in float32.
 */
#include <stdlib.h>

#include "kernels.h"

enum { ROWS_AHEAD = 8 };

/* The source pixel of each kept one. */
static void find_nearest(const Axis *axis, Nearest nearest, int32_t *found) {
    const bool centred = nearest == OPENCV_CENTRE;
    double length = (double)axis->length, scaled = (double)axis->scaled;
    double step = centred ? length / scaled : 1 / (scaled / length), centre = step / 2;
    for (int64_t i = 0; i < axis->first + axis->kept; i++, centre += step) {
        double place = centred ? centre : (double)i * step;
        if (nearest == TORCH_CORNER) place = (float)i * ((float)length / (float)scaled);
        int64_t pixel = least((int64_t)place, axis->length - 1);
        if (i >= axis->first) found[place_of(axis, i - axis->first) - axis->before] = (int32_t)pixel;
    }
}

static void fill_with(int64_t value, MaskTarget target, int64_t first, int64_t count) {
    if (!target.wide) memset((uint8_t *)target.ids + first, (uint8_t)value, (size_t)count);
    for (int64_t at = first; target.wide && at < first + count; at++) ((int64_t *)target.ids)[at] = value;
}

bool warp_mask(const Window *window, const Warp *warp, Nearest nearest, int64_t fill, MaskTarget target) {
    const Axis y = warp->y, x = warp->x;
    int64_t kept_rows = x.kept ? y.kept : 0, gathered = -1;
    int32_t *columns = malloc((size_t)(x.kept + y.kept) * sizeof(int32_t) + (size_t)x.kept + 1);
    if (!columns) return false;
    int32_t *rows = columns + x.kept;
    uint8_t *line = (uint8_t *)(rows + y.kept);
    find_nearest(&x, nearest, columns);
    find_nearest(&y, nearest, rows);
    const bool only_crops = x.scaled == x.length && !x.flipped;

    fill_with(fill, target, 0, y.before * x.size);
    fill_with(fill, target, (y.before + kept_rows) * x.size, (y.size - y.before - kept_rows) * x.size);
    for (int64_t row = 0; row < kept_rows; row++) {
        const uint8_t *source = window->pixels + rows[row] * window->row_stride;
        prefetch_row(window->pixels + rows[least(row + ROWS_AHEAD, kept_rows - 1)] * window->row_stride, x.length);
        if (!only_crops && rows[row] != gathered) {
            for (int64_t i = 0; i < x.kept; i++) line[i] = source[columns[i]];
            gathered = rows[row];
        }
        const uint8_t *made = only_crops ? source + x.first : line;
        const int64_t start = (y.before + row) * x.size, kept = start + x.before;
        fill_with(fill, target, start, x.before);
        if (target.wide) widen_row(made, x.kept, (int64_t *)target.ids + kept, target.streaming);
        else memcpy((uint8_t *)target.ids + kept, made, (size_t)x.kept);
        fill_with(fill, target, kept + x.kept, x.size - x.before - x.kept);
    }
    free(columns);
    return true;
}
