/* Cuts a smaller JPEG out of one that has restart markers, without decoding it.
 *
 * A JPEG is coded in units of 8 or 16 pixels a side, row by row. At a restart marker the coder forgets all that came
 * before, so with a marker every few units the picture is a grid of tiles that stand alone. The tiles under a box,
 * joined under the old header with a new size, decode to the same pixels there. Colour is interpolated from a pixel's
 * neighbours, so the box first grows by a margin.
 */
#include "kernels.h"

enum {
    MARKER = 0xFF,
    BASELINE_FRAME = 0xC0,
    FIRST_RESTART = 0xD0,
    RESTARTS = 8, /* Restart markers count up to this, and start again. */
    START_OF_IMAGE = 0xD8,
    END_OF_IMAGE = 0xD9,
    START_OF_SCAN = 0xDA,
    RESTART_INTERVAL = 0xDD,
    UNIT = 8, /* The side of a unit in pixels, where no colour is subsampled. */
    MARGIN = 1,
    /* libjpeg interpolates the colour of a very narrow picture in another way. */
    LEAST_WIDTH = 8,
};

typedef struct {
    int64_t height, width, tile_height, tile_width;
    size_t size_at, data_at; /* Where the picture's size stands, and where the coded tiles start. */
} Header;

static int64_t read_16(const uint8_t *at) { return at[0] << 8 | at[1]; }

static void write_16(uint8_t *at, int64_t value) {
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

/* False unless it is a baseline JPEG in one scan, whose rows of units are whole numbers of tiles. */
static bool read_header(const uint8_t *jpeg, size_t size, Header *header) {
    int64_t interval = 0, components = 0, unit_width = 0;
    if (size < 2 || jpeg[0] != MARKER || jpeg[1] != START_OF_IMAGE) return false;
    /* Each segment is a marker, its kind, a length that counts itself, and its content. */
    for (size_t at = 2, length; at + 4 <= size && jpeg[at] == MARKER; at += 2 + length) {
        const uint8_t kind = jpeg[at + 1], *content = jpeg + at + 4;
        length = (size_t)read_16(jpeg + at + 2);
        if (length < 4 || at + 2 + length > size) return false;
        if (kind == RESTART_INTERVAL) interval = read_16(content);
        if (kind == BASELINE_FRAME) {
            /* Precision, height, width, the number of components, and for each: an id, its sampling, a table. */
            components = length >= 8 ? content[5] : 0;
            if (!components || (int64_t)length < 8 + 3 * components) return false;
            *header = (Header){read_16(content + 1), read_16(content + 3), UNIT, 0, at + 5, 0};
            unit_width = UNIT;
            for (int64_t i = 0; components > 1 && i < components; i++) {
                unit_width = most(unit_width, UNIT * (content[7 + 3 * i] >> 4));
                header->tile_height = most(header->tile_height, UNIT * (content[7 + 3 * i] & 15));
            }
        }
        if (kind == START_OF_SCAN) {
            if (!interval || !components || content[0] != components) return false;
            header->tile_width = interval * unit_width;
            header->data_at = at + 2 + length;
            return (header->width + unit_width - 1) / unit_width % interval == 0;
        }
    }
    return false;
}

/* Where the next marker starts, or `size` if there is none. In coded data, a 0 follows each other 0xFF. */
static size_t next_marker(const uint8_t *jpeg, size_t size, size_t at) {
    for (const uint8_t *found; at + 1 < size && (found = memchr(jpeg + at, MARKER, size - 1 - at));) {
        if (found[1]) return (size_t)(found - jpeg);
        at = (size_t)(found - jpeg) + 2;
    }
    return size;
}

/* `out` has room for `size` bytes. The box becomes that of the cut, in the pixels of the whole. */
size_t cut_jpeg(const uint8_t *jpeg, size_t size, int64_t box[4], uint8_t *out) {
    Header h = {0};
    if (!read_header(jpeg, size, &h)) return 0;
    if (box[0] < 0 || box[0] >= box[1] || box[1] > h.height || box[2] < 0 || box[2] >= box[3] || box[3] > h.width) {
        return 0;
    }
    int64_t top = most(box[0] - MARGIN, 0) / h.tile_height;
    int64_t bottom = (least(box[1] + MARGIN, h.height) - 1) / h.tile_height + 1;
    int64_t left = most(least(box[2] - MARGIN, h.width - LEAST_WIDTH), 0) / h.tile_width;
    int64_t right = (least(box[3] + MARGIN, h.width) - 1) / h.tile_width + 1;
    int64_t tiles_across = (h.width - 1) / h.tile_width + 1, taken = 0;

    size_t at = h.data_at, made = h.data_at;
    memcpy(out, jpeg, h.data_at);
    for (int64_t row = 0, tile = 0; row < bottom; row++) {
        for (int64_t column = 0; column < tiles_across; column++, tile++) {
            size_t end = next_marker(jpeg, size, at);
            if (end == size) return 0;
            bool is_last = row == bottom - 1 && column == tiles_across - 1 && jpeg[end + 1] == END_OF_IMAGE;
            if (!is_last && jpeg[end + 1] != FIRST_RESTART + tile % RESTARTS) return 0;
            if (row >= top && column >= left && column < right) {
                memcpy(out + made, jpeg + at, end + 2 - at);
                made += end + 2 - at;
                out[made - 1] = (uint8_t)(FIRST_RESTART + taken++ % RESTARTS);
            }
            at = end + 2;
        }
    }
    out[made - 1] = END_OF_IMAGE;
    box[0] = top * h.tile_height, box[1] = least(bottom * h.tile_height, h.height);
    box[2] = left * h.tile_width, box[3] = least(right * h.tile_width, h.width);
    write_16(out + h.size_at, box[1] - box[0]);
    write_16(out + h.size_at + 2, box[3] - box[2]);
    return made;
}
