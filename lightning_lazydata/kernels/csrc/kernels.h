/* What the compiled kernels share. Only the two module files know Python, and they check every argument. */
#pragma once

#include <stddef.h>

#include "simd/vectors.h"

enum {
    CACHE_LINE = 64,
    MOST_CHANNELS = 4,
    PHASES = 3, /* So many vectors, of bytes or of floats, hold whole pixels of 1, 3 or 4 channels. */
};

/* How one axis of the output comes from the source. kernels/warp.py draws this, and builds it from ops. */
typedef struct {
    int64_t start, length; /* The window in the source, */
    int64_t scaled;        /* which is resized to this length, */
    int64_t first, kept;   /* of which this part is kept, */
    int64_t flipped;       /* perhaps reversed, */
    int64_t before, size;  /* and put this far into an output of this size. The rest is padding. */
} Axis;

typedef struct {
    Axis y, x;
} Warp;

/* The window of a uint8 source. The pixels of a row lie side by side, and nothing outside them is ever loaded. */
typedef struct {
    const uint8_t *pixels;
    ptrdiff_t row_stride;
    int channels;
} Window;

/* 1 / d, to twice a float's precision. store.c explains it. */
typedef struct {
    Floats high, low;
} Divisor;

typedef struct {
    Divisor white, std;
    Floats mean;
} Constants;

/* `(x / white - mean) / std` in float32, for each channel. `normalization_prepare` works out the rest from those. */
typedef struct {
    float white, mean[MOST_CHANNELS], std[MOST_CHANNELS];
    float table[MOST_CHANNELS][256]; /* The result for each byte. */
    Constants planar[MOST_CHANNELS], interleaved[PHASES];
    bool vectors_are_exact; /* Whether the constants give the whole table. */
} Normalization;

/* Where an image goes: as uint8, or as float32 if it has a normalization. */
typedef struct {
    char *pixels;
    ptrdiff_t row_stride, plane_stride; /* The plane stride is 0 where channels are interleaved. */
    int channels;
    const Normalization *normalization;
    bool streaming; /* Whether to write past the CPU's cache, which a large batch would only flush. */
} Target;

/* An image with any strides. `format` is the letter of its dtype. */
typedef struct {
    char *values, format;
    int64_t channels, height, width;
    ptrdiff_t apart, down, across; /* The bytes from one channel, row and column to the next. */
} Planes;

/* Which source pixel a resized mask takes. mask.c explains them. */
typedef enum { OPENCV_CORNER, OPENCV_CENTRE, TORCH_CORNER } Nearest;

/* Where a mask goes: as uint8, or as int64. */
typedef struct {
    void *ids;
    bool wide, streaming;
} MaskTarget;

static inline char *row_of(const Planes *image, int64_t channel, int64_t y) {
    return image->values + channel * image->apart + y * image->down;
}

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* The output's row or column that the kept part's `i`th goes to. */
static inline int64_t place_of(const Axis *axis, int64_t i) {
    return axis->before + (axis->flipped ? axis->kept - 1 - i : i);
}

/* Asks for a row that is needed soon. Records lie all over a large file, so the CPU cannot foresee them. It goes
 * into the second cache: a first one of 32 kB would drop a scan's plane, or a resize's rows, before they are used. */
static inline void prefetch_row(const uint8_t *row, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(row + at, 0, 2);
    __builtin_prefetch(row + bytes - 1, 0, 2);
}

/* The same for a row that is only copied, a few rows later. It is kept out of the outer caches, which is faster. */
static inline void prefetch_copied_row(const uint8_t *row, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(row + at, 0, 0);
    __builtin_prefetch(row + bytes - 1, 0, 0);
}

/* The first address from here on at which a cache line starts. */
static inline void *line_start(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

/* resize.c. It gives the kept rows one by one, from the top, and returns NULL if there is no memory. */
typedef struct Resizer Resizer;
Resizer *resizer_new(const Window *window, const Warp *warp);
void resizer_row(Resizer *resizer, int64_t row, uint8_t *out, bool streaming); /* It writes whole vectors. */

/* flip.c */
typedef struct {
    uint8_t early[PHASES * VECTOR], late[PHASES * VECTOR];
} Flip;
void flip_prepare(Flip *flip, int channels);
void flip_row(const Flip *flip, const uint8_t *row, int64_t pixels, int channels, uint8_t *out, bool streaming);

/* store.c */
void normalization_prepare(Normalization *normalization, int channels);
void store_row(const uint8_t *row, int64_t pixels, const Target *target, int64_t y);
void widen_row(const uint8_t *row, int64_t count, int64_t *out, bool streaming);

/* image.c and mask.c return false if there is no memory. */
bool warp_image(const Window *window, const Warp *warp, const uint8_t *fill, const Flip *flip, const Target *target);
bool warp_mask(const Window *window, const Warp *warp, Nearest nearest, int64_t fill, MaskTarget target);

/* strided.c. The output's values lie side by side along the last axis, and it must not overlap the source. */
enum { COPY_AXES = 4 };
typedef struct {
    int64_t length;
    ptrdiff_t from, to; /* The bytes from one value to the next, in the source and in the output. */
} Stride;
typedef struct {
    const char *from;
    char *to;
    Stride axes[COPY_AXES];
    int size;               /* The bytes of a value in the source: 1, 2 or 4. */
    bool widens, streaming; /* `widens` makes int64 of uint8. */
} Copy;
void copy_strided(Copy copy);

/* floats.c. It writes `(x / white - mean) / std`, with a mean and a std for each channel. */
typedef struct {
    float white;
    const float *mean, *std;
    bool streaming;
} Scaling;
void store_floats(const Planes *image, const Planes *out, Scaling scaling);

/* uniforms.c */
void draw_uniforms(const uint64_t *seeds, int64_t samples, int64_t draws, bool torch, double *out);

/* jpeg.c. `box` is top, bottom, left, right. It returns the size of the JPEG in `out`, or 0 if it cannot make one. */
size_t cut_jpeg(const uint8_t *jpeg, size_t size, int64_t box[4], uint8_t *out);
