/* A lookup table for each channel, and the histograms that some are made from. */
#include "rgb.h"

void look_up(const Picture *image, const Picture *out, const uint8_t tables[RGB][LEVELS]) {
    const uint8_t *from = image->pixels;
    uint8_t *to = out->pixels;
    for (int64_t at = 0, bytes = image->height * image->width * RGB; at < bytes; at += RGB) {
        for (int channel = 0; channel < RGB; channel++) to[at + channel] = tables[channel][from[at + channel]];
    }
}

void count_levels(const Picture *image, int64_t counts[RGB][LEVELS]) {
    const uint8_t *end = image->pixels + image->height * image->width * RGB;
    memset(counts, 0, RGB * sizeof *counts);
    for (const uint8_t *pixel = image->pixels; pixel < end; pixel += RGB) {
        for (int channel = 0; channel < RGB; channel++) counts[channel][pixel[channel]]++;
    }
}
