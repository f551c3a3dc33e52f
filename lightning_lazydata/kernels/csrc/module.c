/* The Python module. It checks each array and each warp, and then runs a batch without the GIL. `_native.pyi` describes
 * its functions. It is built twice: as `_native` with the CPU's vector instructions, and as `_plain` without. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

enum {
    MOST_SIDE = 1 << 24, /* Keeps every offset in a row within 32 bits, and every coordinate exact in a float. */
    LEAST_STREAMED_BYTES = 4 << 20, /* A smaller batch may still be in the CPU's cache when it is used. */
};

/* One sample of a batch, once it is checked. */
typedef struct {
    Py_buffer source, out;
    Warp warp;
    Window window;
} Job;

typedef struct {
    Job *jobs;
    Py_ssize_t count, out_bytes;
} Batch;

static bool refuse(PyObject *kind, const char *why) {
    PyErr_SetString(kind, why);
    return false;
}

static bool is_sound(const Axis *axis, Py_ssize_t source_size, Py_ssize_t out_size) {
    const int64_t numbers[] = {axis->start, axis->length, axis->scaled, axis->first,
                               axis->kept,  axis->before, out_size};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (numbers[i] < 0 || numbers[i] > MOST_SIDE) return false;
    }
    return axis->length > 0 && axis->start + axis->length <= source_size && axis->first + axis->kept <= axis->scaled &&
           axis->before + axis->kept <= axis->size && axis->size == out_size;
}

/* The stride of an axis of length 1 means nothing. */
static bool has_stride(const Py_buffer *array, int axis, Py_ssize_t stride) {
    return array->shape[axis] == 1 || array->strides[axis] == stride;
}

static bool has_format(const Py_buffer *array, const char *letters, Py_ssize_t size) {
    return array->itemsize == size && strlen(array->format) == 1 && strchr(letters, array->format[0]) &&
           (uintptr_t)array->buf % (size_t)size == 0;
}

/* An image is height x width x channels and goes to channels x height x width. A mask has two axes on both sides. */
static bool open_job(Job *job, PyObject *source, PyObject *out, int axes) {
    if (PyObject_GetBuffer(source, &job->source, PyBUF_RECORDS_RO) ||
        PyObject_GetBuffer(out, &job->out, PyBUF_RECORDS)) {
        return false;
    }
    const Py_buffer *from = &job->source, *to = &job->out;
    Py_ssize_t channels = from->ndim == 3 ? from->shape[2] : 1;
    if (from->ndim != axes || !has_format(from, "B", 1) || (channels != 1 && channels != 3 && channels != 4) ||
        !has_stride(from, 1, channels) || (axes == 3 && !has_stride(from, 2, 1))) {
        return refuse(PyExc_NotImplementedError, "the source is not rows of uint8 pixels of 1, 3 or 4 channels");
    }
    const Warp *warp = &job->warp;
    if (to->ndim != axes || (axes == 3 && to->shape[0] != channels) ||
        !is_sound(&warp->y, from->shape[0], to->shape[axes - 2]) ||
        !is_sound(&warp->x, from->shape[1], to->shape[axes - 1])) {
        return refuse(PyExc_ValueError, "a warp does not fit its source or its output");
    }
    const uint8_t *corner = (const uint8_t *)from->buf + warp->y.start * from->strides[0] + warp->x.start * channels;
    job->window = (Window){corner, from->strides[0], (int)channels};
    return true;
}

static void close_batch(Batch *batch) {
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        PyBuffer_Release(&batch->jobs[i].source);
        PyBuffer_Release(&batch->jobs[i].out);
    }
    PyMem_Free(batch->jobs);
}

/* The batch must be closed, whatever this returns. */
static bool open_batch(Batch *batch, PyObject *sources, PyObject *outs, const Py_buffer *warps, int axes) {
    Py_ssize_t count = PyList_Size(sources);
    if (PyList_Size(outs) != count || warps->len != count * (Py_ssize_t)sizeof(Warp)) {
        return refuse(PyExc_ValueError, "each source needs one output and one warp");
    }
    if (!(batch->jobs = PyMem_Calloc((size_t)count, sizeof(Job)))) return refuse(PyExc_MemoryError, "");
    batch->count = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        /* A copy, which no other thread can change once it is checked. */
        memcpy(&batch->jobs[i].warp, (const char *)warps->buf + (size_t)i * sizeof(Warp), sizeof(Warp));
        PyObject *source = PyList_GetItem(sources, i), *out = PyList_GetItem(outs, i);
        if (!source || !out || !open_job(&batch->jobs[i], source, out, axes)) return false;
        batch->out_bytes += batch->jobs[i].out.len;
    }
    return true;
}

static bool is_planar(const Py_buffer *out) { return out->shape[0] > 1 && out->strides[0] != out->itemsize; }

static bool check_images(const Batch *batch, bool as_floats) {
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        const Py_buffer *out = &batch->jobs[i].out;
        Py_ssize_t size = as_floats ? sizeof(float) : 1;
        bool aligned = out->strides[0] % size == 0 && out->strides[1] % size == 0;
        bool dense =
            is_planar(out) ? out->strides[0] && has_stride(out, 2, size) : has_stride(out, 2, size * out->shape[0]);
        if (!has_format(out, as_floats ? "f" : "B", size) || !aligned || !dense ||
            out->shape[0] != batch->jobs[0].out.shape[0]) {
            return refuse(PyExc_ValueError, "the outputs are not dense rows of one dtype and number of channels");
        }
    }
    return true;
}

static bool run_images(const Batch *batch, const uint8_t *fill, Normalization *normalization, bool streaming) {
    bool done = true;
    if (!batch->count) return true;
    Flip flip;
    flip_prepare(&flip, batch->jobs[0].window.channels);
    if (normalization) normalization_prepare(normalization, batch->jobs[0].window.channels);
    for (const Job *job = batch->jobs; done && job < batch->jobs + batch->count; job++) {
        ptrdiff_t plane_stride = is_planar(&job->out) ? job->out.strides[0] : 0;
        Target target = {job->out.buf,         job->out.strides[1], plane_stride,
                         job->window.channels, normalization,       streaming};
        done = warp_image(&job->window, &job->warp, fill, &flip, &target);
    }
    finish_streams();
    return done;
}

static PyObject *finish(Batch *batch, Py_buffer *warps, bool done) {
    close_batch(batch);
    PyBuffer_Release(warps);
    if (done) return Py_NewRef(Py_None);
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static PyObject *py_warp_images(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *outs, *constants;
    Py_buffer warps;
    uint8_t fill[MOST_CHANNELS];
    int streams;
    if (!PyArg_ParseTuple(
            arguments, "O!O!y*(bbbb)Op", &PyList_Type, &sources, &PyList_Type, &outs, &warps, fill, fill + 1, fill + 2,
            fill + 3, &constants, &streams
        )) {
        return NULL;
    }
    Batch batch = {0};
    Normalization n;
    bool as_floats = constants != Py_None;
    bool done = (!as_floats || PyArg_ParseTuple(
                                   constants, "f(ffff)(ffff)", &n.white, n.mean, n.mean + 1, n.mean + 2, n.mean + 3,
                                   n.std, n.std + 1, n.std + 2, n.std + 3
                               )) &&
                open_batch(&batch, sources, outs, &warps, 3) && check_images(&batch, as_floats);
    if (done) {
        Py_BEGIN_ALLOW_THREADS
        done = run_images(&batch, fill, as_floats ? &n : NULL, streams || batch.out_bytes >= LEAST_STREAMED_BYTES);
        Py_END_ALLOW_THREADS
    }
    return finish(&batch, &warps, done);
}

static PyObject *py_warp_masks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *outs;
    Py_buffer warps;
    long long fill;
    int nearest;
    if (!PyArg_ParseTuple(
            arguments, "O!O!y*Li", &PyList_Type, &sources, &PyList_Type, &outs, &warps, &fill, &nearest
        )) {
        return NULL;
    }
    Batch batch = {0};
    bool done = open_batch(&batch, sources, outs, &warps, 2), streaming = batch.out_bytes >= LEAST_STREAMED_BYTES;
    for (Py_ssize_t i = 0; done && i < batch.count; i++) {
        const Py_buffer *out = &batch.jobs[i].out;
        if (!(has_format(out, "lq", sizeof(int64_t)) || has_format(out, "B", 1)) || !PyBuffer_IsContiguous(out, 'C')) {
            done = refuse(PyExc_ValueError, "a mask's output is not contiguous uint8 or int64");
        }
    }
    Py_BEGIN_ALLOW_THREADS
    for (const Job *job = batch.jobs; done && job < batch.jobs + batch.count; job++) {
        MaskTarget target = {job->out.buf, job->out.itemsize > 1, streaming};
        done = warp_mask(&job->window, &job->warp, (Nearest)nearest, fill, target);
    }
    finish_streams();
    Py_END_ALLOW_THREADS
    return finish(&batch, &warps, done);
}

/* The array must be channels x height x width. Its buffer must be released, whatever this returns. */
static bool open_planes(PyObject *array, Py_buffer *buffer, int flags, Planes *planes) {
    if (PyObject_GetBuffer(array, buffer, flags)) return false;
    const Py_ssize_t *shape = buffer->shape, *strides = buffer->strides, size = buffer->itemsize;
    bool fits = buffer->ndim == 3 && buffer->len > 0 &&
                has_format(
                    buffer,
                    size == 1   ? "B"
                    : size == 2 ? "Hh"
                                : "f",
                    size
                );
    for (int axis = 0; fits && axis < 3; axis++) fits = strides[axis] % size == 0;
    if (!fits) return refuse(PyExc_NotImplementedError, "the array is not planes of uint8, 16 bits or float32");
    *planes =
        (Planes){buffer->buf, buffer->format[0], shape[0], shape[1], shape[2], strides[0], strides[1], strides[2]};
    return true;
}

static PyObject *py_store_floats(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target;
    Py_buffer numbers, from = {0}, to = {0};
    Planes image, out;
    float white;
    int streaming;
    if (!PyArg_ParseTuple(arguments, "OOfy*p", &source, &target, &white, &numbers, &streaming)) return NULL;
    bool done = open_planes(source, &from, PyBUF_RECORDS_RO, &image) && open_planes(target, &to, PyBUF_RECORDS, &out);
    if (done &&
        (out.format != 'f' || memcmp(from.shape, to.shape, 3 * sizeof *from.shape) ||
         numbers.len != 2 * image.channels * (Py_ssize_t)sizeof(float) || (uintptr_t)numbers.buf % sizeof(float))) {
        done = refuse(PyExc_ValueError, "the output or the means and stds do not fit the image");
    }
    if (done) {
        const float *mean = numbers.buf;
        Py_BEGIN_ALLOW_THREADS
        store_floats(&image, &out, (Scaling){white, mean, mean + image.channels, streaming});
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&numbers), PyBuffer_Release(&from), PyBuffer_Release(&to);
    return done ? Py_NewRef(Py_None) : NULL;
}

static bool open_copy(const Py_buffer *from, const Py_buffer *to, Copy *copy) {
    const int axes = from->ndim;
    if (axes != to->ndim || axes < 1 || axes > COPY_AXES ||
        memcmp(from->shape, to->shape, (size_t)axes * sizeof *from->shape)) {
        return refuse(PyExc_ValueError, "the arrays do not have one shape of 1 to 4 axes");
    }
    copy->from = from->buf, copy->to = to->buf, copy->size = (int)from->itemsize;
    copy->widens = has_format(from, "B", 1) && has_format(to, "lq", sizeof(int64_t));
    bool fits = copy->widens || (to->itemsize == copy->size && (copy->size == 1 || copy->size == 2 || copy->size == 4));
    for (int axis = 0; axis < COPY_AXES; axis++) {
        const int own = axis - COPY_AXES + axes;
        copy->axes[axis] = own < 0 ? (Stride){1, 0, 0} : (Stride){to->shape[own], from->strides[own], to->strides[own]};
        fits = fits && copy->axes[axis].to % to->itemsize == 0;
    }
    return (fits && has_stride(to, axes - 1, to->itemsize)) ||
           refuse(PyExc_NotImplementedError, "the output is not dense rows of the source's 1, 2 or 4 bytes, or int64");
}

static PyObject *py_copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target;
    Py_buffer from = {0}, to = {0};
    int streaming;
    if (!PyArg_ParseTuple(arguments, "OOp", &source, &target, &streaming)) return NULL;
    Copy copy = {.streaming = streaming};
    const bool done = !PyObject_GetBuffer(source, &from, PyBUF_RECORDS_RO) &&
                      !PyObject_GetBuffer(target, &to, PyBUF_RECORDS) && open_copy(&from, &to, &copy);
    if (done && to.len) {
        Py_BEGIN_ALLOW_THREADS
        copy_strided(copy);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&from), PyBuffer_Release(&to);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_uniforms(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer seeds, out;
    int torch = false;
    if (!PyArg_ParseTuple(arguments, "y*w*|p", &seeds, &out, &torch)) return NULL;
    Py_ssize_t samples = seeds.len / (Py_ssize_t)sizeof(uint64_t), values = out.len / (Py_ssize_t)sizeof(double);
    bool sound = ((uintptr_t)seeds.buf | (uintptr_t)out.buf) % sizeof(double) == 0;
    if (sound && samples) draw_uniforms(seeds.buf, samples, values / samples, torch, out.buf);
    PyBuffer_Release(&seeds);
    PyBuffer_Release(&out);
    return sound ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays are not aligned");
}

static PyObject *py_cut_jpeg(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer jpeg;
    long long top, bottom, left, right;
    if (!PyArg_ParseTuple(arguments, "y*LLLL", &jpeg, &top, &bottom, &left, &right)) return NULL;
    int64_t box[] = {top, bottom, left, right};
    uint8_t *cut = PyMem_Malloc((size_t)jpeg.len);
    Py_ssize_t size = cut ? (Py_ssize_t)cut_jpeg(jpeg.buf, (size_t)jpeg.len, box, cut) : 0;
    PyObject *result =
        size ? Py_BuildValue("y#LL", cut, size, (long long)box[0], (long long)box[2]) : Py_NewRef(Py_None);
    PyMem_Free(cut);
    PyBuffer_Release(&jpeg);
    return result;
}

static PyMethodDef FUNCTIONS[] = {
    {"warp_images", py_warp_images, METH_VARARGS, NULL},   {"warp_masks", py_warp_masks, METH_VARARGS, NULL},
    {"store_floats", py_store_floats, METH_VARARGS, NULL}, {"uniforms", py_uniforms, METH_VARARGS, NULL},
    {"cut_jpeg", py_cut_jpeg, METH_VARARGS, NULL},         {"copy", py_copy, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

extern PyMethodDef RGB_FUNCTIONS[]; /* rgb_module.c */

#ifdef PLAIN
#define NAME "_plain"
#define INITIALIZE PyInit__plain
#else
#define NAME "_native"
#define INITIALIZE PyInit__native
#endif

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = NAME, .m_methods = FUNCTIONS};

PyMODINIT_FUNC INITIALIZE(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddFunctions(module, RGB_FUNCTIONS) ||
                   PyModule_AddStringConstant(module, "INSTRUCTIONS", INSTRUCTIONS))) {
        Py_CLEAR(module);
    }
    return module;
}
