/* Copies a view with any strides, such as a flipped or turned window of a mapped scan, into its place in a batch.
 *
 * The source is read once and the output written once, both along their rows. Where those rows do not run the same
 * way, a strip of the source is first put in order in a buffer that stays in the CPU's cache.
 */
#include "kernels.h"

enum { TILE = 128 /* Values along each side. A strip of a tile has a cache line of each column. */ };

/* The shuffle that reverses the values of each lane, or that interleaves those of its words 0 and 1, and 2 and 3. */
INLINE Bytes places_for(int size, bool reversing) {
    Bytes places;
    for (int at = 0; at < VECTOR; at++) {
        const int value = at % LANE / size, pair = at % 8 / size;
        const int zipped = at % LANE / 8 * 8 + pair % 2 * 4 + pair / 2 * size;
        places[at] = (uint8_t)((reversing ? LANE - size - value * size : zipped) + at % size);
    }
    return places;
}

/* Reads a lane from each of as many rows as a vector has values, and writes their columns as rows of the strip. */
INLINE void transpose_block(const char *from, ptrdiff_t step, char *to, int size, Bytes zipping) {
    const int count = LANE / size;
    Bytes rows[LANE], next[LANE];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) rows[i] = load_lanes(from + i * step, from + (i + count) * step);
#pragma GCC unroll 4
    for (int done = 1; done < count; done *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) {
            const Bytes words = (Bytes)zip((Floats)rows[i / 2], (Floats)rows[(i + count) / 2], i % 2);
            next[i] = size == 4 ? words : shuffle(words, zipping);
        }
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) store_vector(to + i * TILE * size, rows[i], false);
}

/* Puts a part of the source in order. Where blocks do not fill it, the last one overlaps the one before. */
INLINE void gather(const char *from, Stride down, Stride across, char *strip, int size, Bytes places) {
    const int64_t tall = LANE / size, wide = VECTOR / size;
    const bool has_vectors = HAS_SHUFFLES && across.length >= wide;
    if (has_vectors && across.from == -size) {
        for (int64_t y = 0; y < down.length; y++) {
            for (int64_t next = 0; next < across.length; next += wide) {
                const int64_t x = least(next, across.length - wide);
                const char *end = from + y * down.from + (1 - x) * size;
                const Bytes reversed = shuffle(load_lanes(end - LANE, end - VECTOR), places);
                store_vector(strip + (y * TILE + x) * size, reversed, false);
            }
        }
    } else if (has_vectors && down.from == size && down.length >= tall) {
        for (int64_t next = 0; next < across.length; next += wide) {
            for (int64_t below = 0; below < down.length; below += tall) {
                const int64_t x = least(next, across.length - wide), y = least(below, down.length - tall);
                char *to = strip + (y * TILE + x) * size;
                transpose_block(from + x * across.from + y * size, across.from, to, size, places);
            }
        }
    } else {
        for (int64_t y = 0; y < down.length; y++) {
            for (int64_t x = 0; x < across.length; x++) {
                memcpy(strip + (y * TILE + x) * size, from + y * down.from + x * across.from, (size_t)size);
            }
        }
    }
}

INLINE void put_values(const char *from, int64_t count, char *out, int size, bool widens, bool streaming) {
    if (widens) widen_row((const uint8_t *)from, count, (int64_t *)(void *)out, streaming);
    else if (!streaming) memcpy(out, from, (size_t)(count * size));
    else for (int64_t at = 0; at < count * size; at += VECTOR) stream(out + at, load_vector(from + at));
}

/* A cache line that is written in both ways is slow. Unless rows are whole vectors, only whole lines are streamed. */
INLINE void put_row(const char *row, int64_t count, char *out, int size, const Copy *copy) {
    const int64_t made = copy->widens ? (int64_t)sizeof(int64_t) : size, per_line = CACHE_LINE / made;
    if (can_stream(copy->streaming, out) && count * made % VECTOR == 0) {
        put_values(row, count, out, size, copy->widens, true);
        return;
    }
    const bool streams = copy->streaming && (uintptr_t)out % (size_t)made == 0;
    const int64_t first = streams ? least(count, ((char *)line_start(out) - out) / made) : count;
    const int64_t end = count - (count - first) % per_line;
    if (first) put_values(row, first, out, size, copy->widens, false);
    put_values(row + first * size, end - first, out + first * made, size, copy->widens, true);
    if (end < count) put_values(row + end * size, count - end, out + end * made, size, copy->widens, false);
}

/* Copies one tile. `ahead` is how far on the same tile of the next plane lies, which is asked for meanwhile. */
INLINE void copy_tile(
    const char *from, char *to, Stride down, Stride across, ptrdiff_t ahead, int size, Bytes places, const Copy *copy
) {
    _Alignas(CACHE_LINE) char strip[CACHE_LINE * TILE];
    const int64_t tall = CACHE_LINE / size;
    const bool is_in_order = across.from == size, is_turned = !is_in_order && across.from != -size;
    const Stride rows = is_turned ? across : down, row = is_turned ? down : across;
    const char *later = from + ahead + least(0, (row.length - 1) * row.from);
    for (int64_t y = 0; y < down.length; y++) {
        if (y < rows.length) prefetch_row((const uint8_t *)later + y * rows.from, row.length * size);
        if (!is_in_order && y % tall == 0) {
            const Stride part = {least(tall, down.length - y), down.from, 0};
            gather(from + y * down.from, part, across, strip, size, places);
        }
        const char *made = is_in_order ? from + y * down.from : strip + y % tall * TILE * size;
        put_row(made, across.length, to + y * down.to, size, copy);
    }
}

INLINE void copy_all(const Copy *copy, int size) {
    const Stride outer = copy->axes[0], planes = copy->axes[1], down = copy->axes[2], across = copy->axes[3];
    const Bytes places = places_for(size, across.from == -size);
    for (int64_t i = 0; i < outer.length * planes.length; i++) {
        const int64_t block = i / planes.length, plane = i % planes.length;
        const char *from = copy->from + block * outer.from + plane * planes.from;
        char *to = copy->to + block * outer.to + plane * planes.to;
        for (int64_t y = 0; y < down.length; y += TILE) {
            for (int64_t x = 0; x < across.length; x += TILE) {
                const Stride rows = {least(TILE, down.length - y), down.from, down.to};
                const Stride columns = {least(TILE, across.length - x), across.from, across.to};
                copy_tile(
                    from + y * down.from + x * across.from, to + y * down.to + x * across.to, rows, columns,
                    plane + 1 < planes.length ? planes.from : 0, size, places, copy
                );
            }
        }
    }
}

static ptrdiff_t distance(Stride axis) { return axis.length > 1 ? most(axis.from, -axis.from) : PTRDIFF_MAX; }

void copy_strided(Copy copy) {
    /* The output's rows stay last. The other axes go in the order in which the source lies in memory. */
    Stride *axes = copy.axes;
    for (int pass = 0; pass < COPY_AXES - 2; pass++) {
        for (int i = 0; i < COPY_AXES - 2; i++) {
            const Stride first = axes[i];
            if (distance(first) < distance(axes[i + 1])) axes[i] = axes[i + 1], axes[i + 1] = first;
        }
    }
    for (Stride *axis = axes; axis < axes + COPY_AXES - 1; axis++) {
        if (axis->from >= 0) continue;
        copy.from += (axis->length - 1) * axis->from, copy.to += (axis->length - 1) * axis->to;
        axis->from = -axis->from, axis->to = -axis->to;
    }
    /* Spelt out, so that the compiler makes a loop for each. */
    if (copy.size == 1) copy_all(&copy, 1);
    else if (copy.size == 2) copy_all(&copy, 2);
    else copy_all(&copy, 4);
    finish_streams();
}
