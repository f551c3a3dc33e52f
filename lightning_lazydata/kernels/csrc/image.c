/* Takes one image from its record to its place in a batch, a row at a time, so that no step leaves the CPU's cache. */
#include <stdlib.h>

#include "kernels.h"

enum { ROWS_AHEAD = 8 };

bool warp_image(const Window *window, const Warp *warp, const uint8_t *fill, const Flip *flip, const Target *target) {
    const Axis *y = &warp->y, *x = &warp->x;
    int channels = window->channels;
    int64_t kept_rows = x->kept ? y->kept : 0, kept_bytes = x->kept * channels;
    int64_t left_bytes = x->before * channels, line_bytes = x->size * channels;
    bool resized = kept_rows && (y->scaled != y->length || x->scaled != x->length);
    bool padded = x->kept != x->size || y->kept != y->size;
    /* Whether a resized or flipped row is just what the target takes, so that it can be made there. */
    bool direct = !padded && !target->normalization && !target->plane_stride &&
                  (resized ? line_bytes % VECTOR == 0 : x->flipped);

    /* A row of padding, and after it the row that is being made. */
    uint8_t *padding = malloc((size_t)(2 * line_bytes + CACHE_LINE + VECTOR));
    Resizer *resizer = resized ? resizer_new(window, warp) : NULL;
    if (!padding || (resized && !resizer)) {
        free(padding);
        free(resizer);
        return false;
    }
    uint8_t *line = line_start(padding + line_bytes), *kept = line + left_bytes;
    for (int64_t at = 0; padded && at < line_bytes; at += channels) {
        for (int channel = 0; channel < channels; channel++) padding[at + channel] = line[at + channel] = fill[channel];
    }

    for (int64_t row = 0; row < y->size; row++) {
        if (row < y->before || row >= y->before + kept_rows) store_row(padding, x->size, target, row);
    }
    for (int64_t row = 0; row < kept_rows; row++) {
        uint8_t *out = direct ? (uint8_t *)target->pixels + place_of(y, row) * target->row_stride : kept;
        bool streaming = can_stream(direct && target->streaming, out);
        const uint8_t *made = line;
        if (resized) {
            resizer_row(resizer, row, out, streaming);
            /* That may have run into the padding on the right. */
            if (padded) memcpy(kept + kept_bytes, padding, (size_t)(line_bytes - left_bytes - kept_bytes));
        } else {
            const uint8_t *source = window->pixels + (y->first + row) * window->row_stride + x->first * channels;
            if (row + ROWS_AHEAD < kept_rows) prefetch_copied_row(source + ROWS_AHEAD * window->row_stride, kept_bytes);
            streaming = streaming && kept_bytes % (PHASES * VECTOR) == 0;
            if (x->flipped) flip_row(flip, source, x->kept, channels, out, streaming);
            else if (padded) memcpy(kept, source, (size_t)kept_bytes);
            else made = source;
        }
        if (!direct) store_row(made, x->size, target, place_of(y, row));
    }
    free(padding);
    free(resizer);
    return true;
}
