/* torch's convolution of each channel with the outer product of two lists of weights, rounded to bytes.
 *
 * torch adds up all the taps in reading order, with a fused multiply-add in float32 for each. Filtering one axis after
 * the other is far cheaper, and differs from that only by rounding errors. So it gives the same byte unless it lands
 * next to a half, and only there is torch's sum worked out.
 */
#include "rgb.h"

/* The most that one operation can be off, for a result below 256. */
static const float ROUNDING_ERROR = 0x1p-17f;

static Floats exact_sums(const uint8_t *corner, ptrdiff_t row_stride, Taps down, Taps across) {
    Floats sums = {0};
    for (int64_t y = 0; y < down.count; y++) {
        for (int64_t x = 0; x < across.count; x++) {
            const Floats weight = floats_of(down.weights[y] * across.weights[x]);
            sums = fused(to_floats(widened(corner + y * row_stride + x * RGB)), weight, sums);
        }
    }
    return sums;
}

void convolve(const Picture *padded, const Picture *out, const float *estimates, Taps down, Taps across) {
    /* torch rounds once for each tap. The estimate rounds up to twice for each weight. */
    const float doubt = (float)(down.count * across.count + 2 * (down.count + across.count + 1)) * ROUNDING_ERROR;
    const int64_t bytes = out->width * RGB;
    for (int64_t y = 0; y < out->height; y++) {
        for (int64_t next = 0; next < bytes; next += VECTOR) {
            const int64_t start = least(next, bytes - VECTOR); /* The last vector overlaps the one before. */
            Ints levels[4];
            for (int64_t i = 0, at = start; i < 4; i++, at += FLOATS) {
                const Floats estimate = (Floats)load_vector(estimates + y * bytes + at);
                const Floats off = estimate - to_floats(levels[i] = rounded(estimate));
                if (any((off > 0.5f - doubt) | (off < doubt - 0.5f))) {
                    levels[i] = rounded(
                        exact_sums(padded->pixels + y * padded->row_stride + at, padded->row_stride, down, across)
                    );
                }
            }
            store_vector(out->pixels + y * bytes + start, as_bytes(levels), false);
        }
    }
}
