/* Pillow's and torchvision's sharpness: a blend of the image with a smoothed copy. The outermost pixels stay as they
 * are.
 *
 * Smoothing weighs a pixel by 5 and its eight neighbours by 1, and divides by 13. That never gives a half, so it rounds
 * the same way however it is computed.
 */
#include "rgb.h"

enum { CENTRE_WEIGHT = 5, TOTAL_WEIGHT = 13 };

bool sharpen(const Picture *image, const Picture *out, double factor, float offset, Library library) {
    const int channels = image->channels;
    /* Copies of the source and of a row of the output, each with room to go past its end. */
    const int64_t row_bytes = image->width * channels, bytes = image->height * row_bytes,
                  inner = row_bytes - 2 * channels;
    uint8_t *copy = malloc((size_t)(bytes + row_bytes + 2 * VECTOR));
    if (!copy) return false;
    uint8_t *made = copy + bytes + VECTOR;
    memcpy(copy, image->pixels, (size_t)bytes);
    if (out->pixels != image->pixels) memcpy(out->pixels, copy, (size_t)bytes);
    for (int64_t y = 1; y < image->height - 1 && inner > 0; y++) {
        for (int64_t at = 0; at < inner; at += VECTOR) {
            Ints results[4];
            for (int i = 0; i < 4; i++) {
                const uint8_t *centre = copy + y * row_bytes + channels + at + i * FLOATS;
                Ints sum = widened(centre) * (CENTRE_WEIGHT - 1);
                for (int down = -1; down <= 1; down++) {
                    for (int across = -1; across <= 1; across++)
                        sum += widened(centre + down * row_bytes + across * channels);
                }
                const Ints smooth = rounded(to_floats(sum) * (1 / (float)TOTAL_WEIGHT)), own = widened(centre);
                results[i] = library == TORCH
                                 ? torch_blended(to_floats(smooth - own), to_floats(own), 1, (float)(1 - factor))
                                 : blended(smooth, own, (float)factor, offset, library);
            }
            store_vector(made + at, as_bytes(results), false);
        }
        memcpy(out->pixels + y * row_bytes + channels, made, (size_t)inner);
    }
    free(copy);
    return true;
}
