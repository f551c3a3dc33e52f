/* Grey, saturation and hue, eight pixels at a time, as Pillow, OpenCV and torchvision on tensors compute them.
 *
 * Which steps round, and in which precision, decides the last bit. So the order of the operations here is not free.
 */
#include "rgb.h"

enum {
    GROUP = 8,
    MOST_SUMMED = 1 << 18, /* Bytes whose greys are added in 32 bits. */
    OPENCV_HUES = 180,
    OPENCV_HSV_BITS = 12,
};

#define DOUBLES(values) __builtin_convertvector(values, EightDoubles)
#define AS(type, values) __builtin_convertvector(values, type)
typedef double EightDoubles __attribute__((vector_size(2 * VECTOR)));

INLINE Pixels load_pixels(const uint8_t *from) {
    /* The second lane ends with the last pixel, so its first pixel is 4 bytes in. */
    const Bytes bytes = load_lanes(from, from + GROUP * RGB - LANE);
    const Ints reds = (Ints){0, 3, 6, 9, 4, 7, 10, 13} | UPPER_BYTES_ZEROED;
    return (Pixels){
        (Ints)shuffle(bytes, (Bytes)reds),
        (Ints)shuffle(bytes, (Bytes)(reds + 1)),
        (Ints)shuffle(bytes, (Bytes)(reds + 2)),
    };
}

/* Writes `changed(pixels, change)` for `count` pixels. The last few go through a copy, which has room for a group. */
INLINE void
change_pixels(const uint8_t *from, uint8_t *to, int64_t count, Ints changed(Pixels, Change), Change change) {
    for (; count >= GROUP; count -= GROUP, from += GROUP * RGB, to += GROUP * RGB) {
        store_pixels(to, changed(load_pixels(from), change));
    }
    if (count) {
        uint8_t rest[GROUP * RGB] = {0};
        memcpy(rest, from, (size_t)count * RGB);
        store_pixels(rest, changed(load_pixels(rest), change));
        memcpy(to, rest, (size_t)count * RGB);
    }
}

INLINE Ints as_level(Ints value) { return smaller(larger(value, ints_of(0)), ints_of(WHITE)); }
INLINE Floats nonzero(Ints divisor) { return to_floats(larger(divisor, ints_of(1))); }

/* ITU-R 601's 0.299, 0.587 and 0.114, in each library's fixed point, or in torch's floats. */
INLINE Ints grey(Pixels p, Library library) {
    if (library == OPENCV) return (p.red * 9798 + p.green * 19235 + p.blue * 3735 + (1 << 14)) >> 15;
    if (library == PILLOW) return (p.red * 19595 + p.green * 38470 + p.blue * 7471 + (1 << 15)) >> 16;
    const Floats two = fused(to_floats(p.green), floats_of(0.587f), to_floats(p.red) * 0.2989f);
    return torch_blended(to_floats(p.blue), two, 1, 0.114f);
}

int64_t sum_grey(const Picture *image, Library library) {
    const int64_t bytes = image->height * image->width * RGB, whole = bytes - bytes % (GROUP * RGB);
    uint8_t rest[GROUP * RGB] = {0};
    memcpy(rest, image->pixels + whole, (size_t)(bytes - whole));
    int64_t total = 0;
    for (int64_t at = 0; at <= whole;) {
        Ints sums = {0};
        for (const int64_t end = least(at + MOST_SUMMED, whole); at <= end; at += GROUP * RGB) {
            sums += grey(load_pixels(at < whole ? image->pixels + at : rest), library);
        }
        for (int i = 0; i < GROUP; i++) total += sums[i];
    }
    return total;
}

INLINE Ints blended_with_grey(Pixels p, Change change, Library library) {
    const Ints base = grey(p, PILLOW);
    const float factor = (float)change.factor;
    return joined((Pixels){
        blended(base, p.red, factor, change.offset, library),
        blended(base, p.green, factor, change.offset, library),
        blended(base, p.blue, factor, change.offset, library),
    });
}

INLINE Ints pillow_saturated(Pixels p, Change change) { return blended_with_grey(p, change, PILLOW); }
INLINE Ints pillow_fused_saturated(Pixels p, Change change) { return blended_with_grey(p, change, PILLOW_FUSED); }

INLINE Ints torch_saturated(Pixels p, Change change) {
    const Floats base = to_floats(grey(p, TORCH));
    const float own = (float)change.factor, other = (float)(1 - change.factor);
    return joined((Pixels){
        torch_blended(base, to_floats(p.red), own, other),
        torch_blended(base, to_floats(p.green), own, other),
        torch_blended(base, to_floats(p.blue), own, other),
    });
}

/* `addWeighted` of the image and its grey. */
INLINE Ints opencv_saturated(Pixels p, Change change) {
    const double factor = change.factor;
    const Floats base = to_floats(grey(p, OPENCV)) * (float)(1 - factor), weight = floats_of((float)factor);
    return joined((Pixels){
        rounded(fused(to_floats(p.red), weight, base)),
        rounded(fused(to_floats(p.green), weight, base)),
        rounded(fused(to_floats(p.blue), weight, base)),
    });
}

void saturate(const Picture *image, const Picture *out, Change change, Library library) {
    const int64_t count = image->height * image->width;
    if (library == OPENCV) change_pixels(image->pixels, out->pixels, count, opencv_saturated, change);
    else if (library == TORCH) change_pixels(image->pixels, out->pixels, count, torch_saturated, change);
    else if (library == PILLOW_FUSED) change_pixels(image->pixels, out->pixels, count, pillow_fused_saturated, change);
    else change_pixels(image->pixels, out->pixels, count, pillow_saturated, change);
}

/* In each sixth of the hue circle, one channel is highest, one is lowest, and the third rises or falls between them. */
INLINE Ints from_sector(Ints sector, Ints high, Ints middle, Ints low) {
    /* For each sector, the bytes say which of the three is red, green and blue. A full turn is the first again. */
    const Ints orders = {0x020100, 0x020001, 0x010002, 0x000102, 0x000201, 0x010200, 0x020100};
    const Ints starts = (Ints){0, 4, 8, 12, 0, 4, 8, 12} * 0x010101;
    return (Ints)shuffle((Bytes)(high | middle << 8 | low << 16), (Bytes)(permute(orders, sector) + starts));
}

/* Pillow's hue has 255 steps to the circle, and wraps as a byte. Its C mixes floats and doubles. */
INLINE Ints pillow_shifted(Pixels p, Change change) {
    const Ints high = larger(p.red, larger(p.green, p.blue)), range = high - smaller(p.red, smaller(p.green, p.blue));
    const Ints is_red = p.red == high, is_green = p.green == high;
    const Floats ahead = to_floats(high - where(is_red, p.blue, where(is_green, p.red, p.green))) / nonzero(range);
    const Floats behind = to_floats(high - where(is_red, p.green, where(is_green, p.blue, p.red))) / nonzero(range);
    const Floats sixths = AS(Floats, DOUBLES(~is_red & (4 + 2 * is_green)) + DOUBLES(ahead) - DOUBLES(behind));
    const Floats turn = AS(Floats, DOUBLES(sixths) * (1.0 / 6) - DOUBLES(sixths < 0));
    const Ints hue = (AS(Ints, DOUBLES(turn) * WHITE) + change.hue) & WHITE;
    const Floats saturation = to_floats(truncated(to_floats(range) / nonzero(high) * WHITE)) / WHITE;

    const Ints sector = (hue * 6 * 257 + 257) >> 16; /* hue * 6 / 255 */
    const Floats within = to_floats(hue * 6 - sector * WHITE) / WHITE;
    const Ints falling = AS(Ints, DOUBLES(high) * (1 - DOUBLES(saturation * within)) + 0.5);
    const Ints rising = AS(Ints, DOUBLES(high) * (1 - DOUBLES(saturation) * (1 - DOUBLES(within))) + 0.5);
    const Ints low = rounded(to_floats(high) * (1 - saturation));
    return from_sector(sector, high, where((sector & 1) == 1, falling, rising), low);
}

/* OpenCV goes to HSV in fixed point, with rounded reciprocals, and back in floats. */
INLINE Ints opencv_shifted(Pixels p, Change change, Ints to_level(Floats)) {
    const int one = 1 << OPENCV_HSV_BITS;
    const Ints high = larger(p.red, larger(p.green, p.blue)), range = high - smaller(p.red, smaller(p.green, p.blue));
    const Ints saturation = (range * rounded((float)(WHITE * one) / nonzero(high)) + one / 2) >> OPENCV_HSV_BITS;
    Ints hue = where(p.green == high, p.blue - p.red + 2 * range, p.red - p.green + 4 * range);
    hue = where(p.red == high, p.green - p.blue, hue);
    hue = (hue * rounded((float)(OPENCV_HUES / 6 * one) / nonzero(range)) + one / 2) >> OPENCV_HSV_BITS;
    hue += ((hue < 0) & OPENCV_HUES) + change.hue;
    hue -= (hue >= OPENCV_HUES) & OPENCV_HUES;

    const Floats sixths = to_floats(hue) * (6 / (float)OPENCV_HUES);
    /* albumentations leaves grey pixels grey. */
    const Floats s = to_floats(as_level(saturation + change.colour) & (saturation != 0)) * (1 / (float)WHITE);
    const Floats v = to_floats(as_level(high + change.light)) * (1 / (float)WHITE);
    const Ints sector = truncated(sixths);
    const Floats within = sixths - to_floats(sector);
    const Floats drop = (Floats)where((sector & 1) == 1, (Ints)within, (Ints)(1 - within));
    const Floats middle = v * fused(-s, drop, floats_of(1));
    return from_sector(sector, to_level(v * WHITE), to_level(middle * WHITE), to_level(v * (1 - s) * WHITE));
}

INLINE Ints opencv_shifted_in_groups(Pixels p, Change change) { return opencv_shifted(p, change, truncated); }
INLINE Ints opencv_shifted_in_rest(Pixels p, Change change) { return opencv_shifted(p, change, rounded); }

INLINE Floats ones_where(Ints holds) { return to_floats(holds & 1); }

/* torchvision works in float32 from 0 to 1 throughout, and takes 1 to just below 256. */
INLINE Ints torch_shifted(Pixels p, Change change) {
    const float unit = (float)(1 / (double)WHITE), top = (float)((double)LEVELS - 1e-3);
    const Ints high = larger(p.red, larger(p.green, p.blue)), low = smaller(p.red, smaller(p.green, p.blue));
    const Ints is_red = p.red == high, is_green = p.green == high;
    const Floats v = to_floats(high) * unit, range = v - to_floats(low) * unit, if_grey = ones_where(high == low);
    const Floats ahead = v - to_floats(where(is_red, p.blue, where(is_green, p.red, p.green))) * unit;
    const Floats behind = v - to_floats(where(is_red, p.green, where(is_green, p.blue, p.red))) * unit;
    const Floats sixths =
        ahead / (range + if_grey) + to_floats(~is_red & (4 + 2 * is_green)) - behind / (range + if_grey);
    Floats turn = sixths * (float)(1.0 / 6) + 1;
    turn = turn - ones_where(turn >= 1) + (float)change.factor;
    turn = (turn - ones_where(turn >= 1) + ones_where(turn < 0)) * 6;

    const Ints sector = truncated(turn);
    const Floats s = range / (v + if_grey), drop = s * (turn - to_floats(sector));
    const Ints middle =
        where((sector & 1) == 1, truncated((1 - drop) * v * top), truncated((drop + (1 - s)) * v * top));
    return from_sector(sector, truncated(v * top), middle, truncated((1 - s) * v * top));
}

/* `change.hue` is in the library's steps of hue, and is less than a turn. OpenCV truncates RGB in whole groups of a
 * row's pixels, and rounds it in the rest. */
void shift_hsv(const Picture *image, const Picture *out, Change change, Library library, int group) {
    const int64_t rest = group ? image->width % group : 0, grouped = image->width - rest;
    for (int64_t y = 0; y < image->height; y++) {
        const uint8_t *from = image->pixels + y * image->width * RGB;
        uint8_t *to = out->pixels + y * image->width * RGB;
        if (library == OPENCV) {
            change_pixels(from, to, grouped, opencv_shifted_in_groups, change);
            change_pixels(from + grouped * RGB, to + grouped * RGB, rest, opencv_shifted_in_rest, change);
        } else if (library == TORCH) {
            change_pixels(from, to, image->width, torch_shifted, change);
        } else {
            change_pixels(from, to, image->width, pillow_shifted, change);
        }
    }
}
