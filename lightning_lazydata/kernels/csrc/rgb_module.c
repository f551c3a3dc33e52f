/* The functions of `_native` that work on one RGB or grey image. Each checks its arguments, and then runs without the
 * GIL.
 * `_native.pyi` describes them. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "rgb.h"

enum {
    MOST_SIDE = 1 << 14,   /* With MOST_NUMBER, this keeps an affine transform's coordinates far within 64 bits. */
    MOST_NUMBER = 1 << 14, /* Of a factor or a matrix. A blend then stays within 32 bits. */
};

/* What a function allows besides RGB images of one size. The source of a resize may also have gaps between its rows. */
enum { GREY = 1, RESIZING = 2 };

/* A source and its output, once they are checked. */
typedef struct {
    Py_buffer buffers[2];
    Picture image, out;
} Pair;

static bool require(bool holds, PyObject *kind, const char *why) {
    if (!holds) PyErr_SetString(kind, why);
    return holds;
}

static bool open_picture(PyObject *array, Py_buffer *buffer, Picture *image, int flags, int allowed) {
    if (PyObject_GetBuffer(array, buffer, flags)) return false;
    const bool may_have_gaps = allowed & RESIZING;
    const Py_ssize_t *shape = buffer->shape, *strides = buffer->strides;
    bool fits = buffer->ndim == 3 && !strcmp(buffer->format, "B") &&
                (shape[2] == RGB || (shape[2] == 1 && allowed & GREY)) && buffer->len > 0 && shape[0] <= MOST_SIDE &&
                shape[1] <= MOST_SIDE &&
                (may_have_gaps ? (strides[2] == 1 || shape[2] == 1) && (strides[1] == shape[2] || shape[1] == 1)
                               : PyBuffer_IsContiguous(buffer, 'C'));
    if (fits)
        *image =
            (Picture){buffer->buf, shape[0], shape[1], may_have_gaps ? strides[0] : shape[1] * shape[2], (int)shape[2]};
    return require(fits, PyExc_NotImplementedError, "an image is not dense rows of uint8 RGB pixels, or is too large");
}

/* The pair must be closed, whatever this returns. */
static bool open_pair(Pair *pair, PyObject *image, PyObject *out, int allowed) {
    const Picture *from = &pair->image, *to = &pair->out;
    return open_picture(image, pair->buffers, &pair->image, PyBUF_RECORDS_RO, allowed) &&
           open_picture(out, pair->buffers + 1, &pair->out, PyBUF_RECORDS, allowed & GREY) &&
           require(
               from->channels == to->channels &&
                   (allowed & RESIZING || (from->height == to->height && from->width == to->width)),
               PyExc_ValueError, "the output has another size than the image"
           );
}

static PyObject *close_pair(Pair *pair, bool done) {
    PyBuffer_Release(pair->buffers);
    PyBuffer_Release(pair->buffers + 1);
    if (done) return Py_NewRef(Py_None);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static bool is_moderate(double number) {
    return require(fabs(number) <= (double)MOST_NUMBER, PyExc_NotImplementedError, "a number is too large");
}

static bool is_filter(int filter, bool nearest_too) {
    bool known = filter == BILINEAR || filter == BICUBIC || (nearest_too && filter == NEAREST);
    return require(known, PyExc_NotImplementedError, "this filter has no kernel");
}

#define WITHOUT_GIL(statement) \
    Py_BEGIN_ALLOW_THREADS \
    statement; \
    Py_END_ALLOW_THREADS

/* Fills in the rest of an axis that has `scaled` and `first`. */
static bool is_part(Axis *axis, int64_t length, int64_t kept) {
    axis->length = length, axis->kept = kept;
    bool fits =
        axis->scaled <= MOST_SIDE && axis->first >= 0 && axis->first <= MOST_SIDE && axis->first + kept <= axis->scaled;
    return require(fits, PyExc_NotImplementedError, "the output is no part of a resized image that has a kernel");
}

static PyObject *py_resample(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    int height, width, top, left, filter, library, vertical_first;
    if (!PyArg_ParseTuple(
            arguments, "OO(ii)(ii)iip", &image, &out, &height, &width, &top, &left, &filter, &library, &vertical_first
        )) {
        return NULL;
    }
    Warp part = {{.scaled = height, .first = top}, {.scaled = width, .first = left}};
    bool done = is_filter(filter, false) && open_pair(&pair, image, out, GREY | RESIZING) &&
                is_part(&part.y, pair.image.height, pair.out.height) &&
                is_part(&part.x, pair.image.width, pair.out.width);
    if (done)
        WITHOUT_GIL(done = resample(&pair.image, &pair.out, &part, (Filter)filter, (Library)library, vertical_first))
    return close_pair(&pair, done);
}

static PyObject *py_resize_by_area(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    const Picture *from = &pair.image, *to = &pair.out;
    bool done = PyArg_ParseTuple(arguments, "OO", &image, &out) && open_pair(&pair, image, out, GREY | RESIZING) &&
                require(
                    to->height <= from->height && to->width <= from->width &&
                        (from->height % to->height || from->width % to->width),
                    PyExc_NotImplementedError, "OpenCV enlarges, and shrinks by whole factors, in other ways"
                );
    if (done) WITHOUT_GIL(done = resize_by_area(from, to))
    return close_pair(&pair, done);
}

static PyObject *py_affine(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    double m[6];
    uint8_t fill[RGB];
    int filter, library;
    bool done = PyArg_ParseTuple(
                    arguments, "OO(dddddd)ii(bbb)", &image, &out, m, m + 1, m + 2, m + 3, m + 4, m + 5, &filter,
                    &library, fill, fill + 1, fill + 2
                ) &&
                is_filter(filter, true) && open_pair(&pair, image, out, GREY);
    for (int i = 0; done && i < 6; i++) done = is_moderate(m[i]);
    if (done) WITHOUT_GIL(done = affine(&pair.image, &pair.out, m, (Filter)filter, (Library)library, fill))
    return close_pair(&pair, done);
}

static PyObject *py_sharpen(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    double factor;
    int library, rounds = 0;
    bool done = PyArg_ParseTuple(arguments, "OOdi|p", &image, &out, &factor, &library, &rounds) &&
                is_moderate(factor) && open_pair(&pair, image, out, GREY);
    if (done) WITHOUT_GIL(done = sharpen(&pair.image, &pair.out, factor, rounds ? 0.5f : 0, (Library)library))
    return close_pair(&pair, done);
}

static bool holds_floats(const Py_buffer *buffer, int64_t count) {
    bool holds =
        count > 0 && buffer->len == count * (int64_t)sizeof(float) && (uintptr_t)buffer->buf % sizeof(float) == 0;
    return require(holds, PyExc_ValueError, "the floats do not fit the images");
}

static PyObject *py_convolve(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *padded, *out;
    Py_buffer estimates, down, across;
    if (!PyArg_ParseTuple(arguments, "OOy*y*y*", &padded, &out, &estimates, &down, &across)) return NULL;
    Pair pair = {0};
    bool done = open_pair(&pair, padded, out, RESIZING);
    const Taps rows = {down.buf, pair.image.height - pair.out.height + 1};
    const Taps columns = {across.buf, pair.image.width - pair.out.width + 1};
    done = done && holds_floats(&estimates, pair.out.height * pair.out.width * RGB) &&
           holds_floats(&down, rows.count) && holds_floats(&across, columns.count) &&
           require(pair.out.width * RGB >= VECTOR, PyExc_NotImplementedError, "the image is too narrow");
    if (done) WITHOUT_GIL(convolve(&pair.image, &pair.out, estimates.buf, rows, columns))
    PyBuffer_Release(&estimates), PyBuffer_Release(&down), PyBuffer_Release(&across);
    return close_pair(&pair, done);
}

static PyObject *py_look_up(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    const char *tables;
    Py_ssize_t size;
    bool done = PyArg_ParseTuple(arguments, "OOy#", &image, &out, &tables, &size) && open_pair(&pair, image, out, 0) &&
                require(size == RGB * LEVELS, PyExc_ValueError, "there are not 3 tables");
    if (done) WITHOUT_GIL(look_up(&pair.image, &pair.out, (const uint8_t (*)[LEVELS])tables))
    return close_pair(&pair, done);
}

static PyObject *py_saturate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    Change change = {0};
    int library, rounds = 0;
    bool done = PyArg_ParseTuple(arguments, "OOdi|p", &image, &out, &change.factor, &library, &rounds) &&
                is_moderate(change.factor) && open_pair(&pair, image, out, 0);
    change.offset = rounds ? 0.5f : 0;
    if (done) WITHOUT_GIL(saturate(&pair.image, &pair.out, change, (Library)library))
    return close_pair(&pair, done);
}

static PyObject *py_shift_hsv(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *image, *out;
    Pair pair = {0};
    double turns;
    short colour, light;
    uint8_t hue, group;
    int library;
    bool done =
        PyArg_ParseTuple(arguments, "OOd(bhh)ib", &image, &out, &turns, &hue, &colour, &light, &library, &group) &&
        is_moderate(turns) && open_pair(&pair, image, out, 0);
    if (done)
        WITHOUT_GIL(shift_hsv(&pair.image, &pair.out, (Change){turns, hue, colour, light, 0}, (Library)library, group))
    return close_pair(&pair, done);
}

static PyObject *py_sum_grey(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *array;
    Py_buffer buffer = {0};
    Picture image;
    int library;
    long long sum = 0;
    bool done = PyArg_ParseTuple(arguments, "Oi", &array, &library) &&
                open_picture(array, &buffer, &image, PyBUF_RECORDS_RO, 0);
    if (done) WITHOUT_GIL(sum = sum_grey(&image, (Library)library))
    PyBuffer_Release(&buffer);
    return done ? PyLong_FromLongLong(sum) : NULL;
}

static PyObject *py_count_levels(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer buffer = {0};
    Picture image;
    int64_t counts[RGB][LEVELS];
    bool done = open_picture(array, &buffer, &image, PyBUF_RECORDS_RO, 0);
    if (done) WITHOUT_GIL(count_levels(&image, counts))
    PyBuffer_Release(&buffer);
    return done ? PyBytes_FromStringAndSize((const char *)counts, sizeof counts) : NULL;
}

PyMethodDef RGB_FUNCTIONS[] = {
    {"resample", py_resample, METH_VARARGS, NULL},
    {"affine", py_affine, METH_VARARGS, NULL},
    {"sharpen", py_sharpen, METH_VARARGS, NULL},
    {"convolve", py_convolve, METH_VARARGS, NULL},
    {"look_up", py_look_up, METH_VARARGS, NULL},
    {"saturate", py_saturate, METH_VARARGS, NULL},
    {"shift_hsv", py_shift_hsv, METH_VARARGS, NULL},
    {"sum_grey", py_sum_grey, METH_VARARGS, NULL},
    {"count_levels", py_count_levels, METH_O, NULL},
    {"resize_by_area", py_resize_by_area, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
