/* The Python module `zarrloader.kernel.native`. Each function borrows its arguments' buffers, checks their sizes,
 * releases the GIL, and calls the C that does the work. */
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* free-threaded Python has no limited API */
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <string.h>

#include "kernel.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Stores are little-endian, and the kernel copies their values as they are."
#endif

/* Far more than any real chunk or row, and small enough that its product with a size in memory does not overflow. */
#define LARGEST_CHUNK_BYTES ((int64_t)1 << 40)

/* A buffer that a call has borrowed, or memory that it has allocated. They form a list, which `release` frees. */

typedef struct Resource {
    struct Resource *earlier;
    Py_buffer view;
    int64_t room[];
} Resource;

static Resource *new_resource(Resource **held, size_t room) {
    Resource *resource = PyMem_Calloc(1, sizeof *resource + room);
    if (!resource) return (Resource *)PyErr_NoMemory();
    resource->earlier = *held;
    return *held = resource;
}

static void *allocate(Resource **held, size_t count, size_t size) {
    Resource *resource = new_resource(held, count * size);
    return resource ? resource->room : NULL;
}

static PyObject *release(Resource *held, PyObject *result) {
    while (held) {
        Resource *earlier = held->earlier;
        PyBuffer_Release(&held->view);
        PyMem_Free(held);
        held = earlier;
    }
    return result;
}

static bool require(bool holds, const char *problem) {
    if (!holds) PyErr_SetString(PyExc_ValueError, problem);
    return holds;
}

static bool borrow(Resource **held, PyObject *object, int access, Memory *out) {
    Resource *resource = new_resource(held, 0);
    if (!resource || PyObject_GetBuffer(object, &resource->view, access) < 0) return false;
    *out = (Memory){resource->view.buf, resource->view.len};
    return true;
}

/* Borrows an array of `*count` items. If `*count` is negative, any number will do, and is stored there. */
static bool borrow_items(Resource **held, PyObject *object, int access, int64_t item_bytes, int64_t *count, void *out) {
    Memory memory;
    if (!borrow(held, object, access, &memory)) return false;
    if (*count < 0) *count = memory.size / item_bytes;
    memcpy(out, &memory.bytes, sizeof memory.bytes);
    bool aligned = memory.size == 0 || (uintptr_t)memory.bytes % smaller(item_bytes, 8) == 0;
    return require(aligned && memory.size == *count * item_bytes, "an array has the wrong length or alignment");
}

static bool read_numbers(Resource **held, PyObject *object, int64_t *count, const int64_t **out) {
    return borrow_items(held, object, PyBUF_SIMPLE, sizeof **out, count, out);
}

static bool write_numbers(Resource **held, PyObject *object, int64_t *count, int64_t **out) {
    return borrow_items(held, object, PyBUF_WRITABLE, sizeof **out, count, out);
}

/* Jobs */

static bool parse_paths(Resource **held, PyObject *tuple, int64_t *count, const char ***paths) {
    if (!(*paths = allocate(held, *count = PyTuple_Size(tuple), sizeof **paths))) return false;
    for (int64_t i = 0; i < *count; i++) {
        if (!((*paths)[i] = PyBytes_AsString(PyTuple_GetItem(tuple, i)))) return false;
    }
    return true;
}

static bool parse_buffers(Resource **held, PyObject *list, int64_t *count, const Memory **out) {
    if (!require(PyList_Check(list), "buffers must be in a list")) return false;
    Memory *buffers = allocate(held, *count = PyList_Size(list), sizeof *buffers);
    for (int64_t i = 0; buffers && i < *count; i++) {
        if (!borrow(held, PyList_GetItem(list, i), PyBUF_SIMPLE, buffers + i)) return false;
    }
    return (*out = buffers) != NULL;
}

static bool parse_source(Resource **held, PyObject *source, Job *job) {
    if (PyTuple_Check(source)) return parse_paths(held, source, &job->file_count, &job->paths);
    return parse_buffers(held, source, &job->file_count, &job->buffers);
}

static bool parse_targets(Resource **held, PyObject *tuple, Placement *placement) {
    int64_t count = placement->target_count = PyTuple_Size(tuple);
    Memory *targets = allocate(held, count, sizeof *targets);
    placement->targets = targets;
    placement->target_edges = allocate(held, count + 1, sizeof *placement->target_edges);
    if (!targets || !placement->target_edges) return false;
    for (int64_t i = 0; i < count; i++) {
        if (!borrow(held, PyTuple_GetItem(tuple, i), PyBUF_WRITABLE, targets + i)) return false;
    }
    return require(count <= INT32_MAX, "too many targets");
}

static bool parse_boxes(Resource **held, PyObject *tile, PyObject *lines, Job *job) {
    Placement *placement = &job->placement;
    placement->axes = placement->box_count = -1;
    if (!read_numbers(held, tile, &placement->axes, &placement->tile)) return false;
    int64_t left = job->chunk_entries = placement->tile_bytes = job->chunk_entries * placement->entry_bytes;
    placement->entry_bytes = 1;
    for (int64_t axis = 0; left && axis < placement->axes; axis++) {
        const int64_t size = placement->tile[axis];
        left = size > 0 && left % size == 0 ? left / size : 0;
    }
    const bool is_plain = placement->widening == AS_STORED && !placement->stops;
    const bool is_a_chunk = left == 1 && placement->axes > 0 && placement->axes <= MOST_AXES;
    const int64_t line_bytes = box_columns(placement->axes) * sizeof *placement->boxes;
    return require(is_plain && is_a_chunk, "a tile is not a chunk") &&
           borrow_items(held, lines, PyBUF_SIMPLE, line_bytes, &placement->box_count, &placement->boxes);
}

static bool parse_job(Resource **held, PyObject *tuple, Job *job) {
    PyObject *source, *chunks, *statuses, *starts, *stops, *places, *tile, *boxes, *targets;
    long long entry_bytes, chunk_entries;
    int widening, checksummed, compressed, direct;
    if (!PyArg_ParseTuple(
            tuple, "OOOOOOOOO!LLippp", &source, &chunks, &statuses, &starts, &stops, &places, &tile, &boxes,
            &PyTuple_Type, &targets, &entry_bytes, &chunk_entries, &widening, &checksummed, &compressed, &direct
        )) {
        return false;
    }
    bool sized = entry_bytes > 0 && chunk_entries > 0 && chunk_entries <= LARGEST_CHUNK_BYTES / entry_bytes;
    bool widens_rightly = widening == AS_STORED || (widening == UINT16_TO_INT32 && entry_bytes % 2 == 0) ||
                          (widening == INT32_TO_INT64 && entry_bytes % 4 == 0);
    if (!require(sized && widens_rightly, "a job's entries have an impossible size")) return false;

    *job = (Job){
        .chunk_count = -1,
        .chunk_entries = chunk_entries,
        .checksummed = checksummed,
        .compressed = compressed,
        .direct = direct,
        .placement = {.ranges = -1, .entry_bytes = entry_bytes, .widening = widening},
    };
    Placement *placement = &job->placement;
    return parse_source(held, source, job) &&
           borrow_items(held, chunks, PyBUF_SIMPLE, sizeof *job->chunks, &job->chunk_count, &job->chunks) &&
           borrow_items(held, statuses, PyBUF_WRITABLE, sizeof *job->statuses, &job->chunk_count, &job->statuses) &&
           read_numbers(held, starts, &placement->ranges, &placement->starts) &&
           (stops == Py_None || read_numbers(held, stops, &placement->ranges, &placement->stops)) &&
           read_numbers(held, places, &placement->ranges, &placement->places) &&
           (tile == Py_None || parse_boxes(held, tile, boxes, job)) &&
           parse_targets(held, targets, placement);
}

static bool parse_work(Resource **held, PyObject *arguments, Work *work) {
    PyObject *jobs, *scratch_object, *stop_object;
    long long stored_room, decoded_room;
    unsigned long long decompress;
    if (!PyArg_ParseTuple(
            arguments, "O!KiiOLLO", &PyTuple_Type, &jobs, &decompress, &work->threads, &work->depth, &scratch_object,
            &stored_room, &decoded_room, &stop_object
        )) {
        return false;
    }
    Memory scratch, stop;
    if (!borrow(held, scratch_object, PyBUF_WRITABLE, &scratch)) return false;
    if (!borrow(held, stop_object, PyBUF_SIMPLE, &stop)) return false;
    bool has_threads = 1 <= work->threads && work->threads <= work->depth && work->depth <= MOST_THREADS;
    if (!require(has_threads && decompress && stop.size == 1, "impossible threads, decompressor or stop flag")) return false;
    int64_t share = scratch.size / work->depth;
    bool roomy = stored_room >= 0 && decoded_room >= 0 && stored_room <= share && decoded_room <= share - stored_room;
    if (!require(roomy, "the scratch memory is too small")) return false;

    work->decompress = (Decompress)(uintptr_t)decompress;
    work->scratch = scratch.bytes;
    work->stored_room = stored_room;
    work->decoded_room = decoded_room;
    work->stop = stop.bytes;
    work->job_count = PyTuple_Size(jobs);
    if (!(work->jobs = allocate(held, work->job_count, sizeof *work->jobs))) return false;
    for (int64_t i = 0; i < work->job_count; i++) {
        if (!parse_job(held, PyTuple_GetItem(jobs, i), work->jobs + i)) return false;
    }
    return true;
}

/* The module's functions. compiled.py is their only caller. */

static PyObject *py_run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Resource *held = NULL;
    Work work;
    if (!parse_work(&held, arguments, &work)) return release(held, NULL);
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = run_work(&work);
    Py_END_ALLOW_THREADS
    PyObject *result = Py_BuildValue(
        "ddii", outcome.reading_seconds, outcome.decoding_seconds, outcome.waited_for_disk, outcome.direct_refused
    );
    return release(held, result);
}

static PyObject *py_expand(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *values, *columns, *offsets, *out_object;
    long long value_bytes, width;
    if (!PyArg_ParseTuple(arguments, "OOOLLO", &values, &columns, &offsets, &value_bytes, &width, &out_object)) {
        return NULL;
    }
    if (!require(value_bytes > 0 && width > 0 && width <= LARGEST_CHUNK_BYTES / value_bytes, "impossible rows")) {
        return NULL;
    }
    Resource *held = NULL;
    SparseRows sparse = {.value_count = -1, .value_bytes = value_bytes, .rows = -1, .width = width};
    int64_t offset_count = -1;
    bool parsed = borrow_items(&held, values, PyBUF_SIMPLE, value_bytes, &sparse.value_count, &sparse.values) &&
                  borrow_items(&held, columns, PyBUF_SIMPLE, sizeof(int32_t), &sparse.value_count, &sparse.columns) &&
                  read_numbers(&held, offsets, &offset_count, &sparse.offsets);
    Memory out;
    if (!parsed || !borrow(&held, out_object, PyBUF_WRITABLE, &out)) return release(held, NULL);
    sparse.rows = out.size / (width * value_bytes);
    if (!require(offset_count == sparse.rows + 1, "the offsets do not match the rows")) return release(held, NULL);
    uint8_t *blank = allocate(&held, width, value_bytes);
    if (!blank) return release(held, NULL);
    bool in_bounds;
    Py_BEGIN_ALLOW_THREADS
    in_bounds = expand(&sparse, blank, out.bytes);
    Py_END_ALLOW_THREADS
    return release(held, PyBool_FromLong(in_bounds));
}

static PyObject *py_sparsify(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given, *marks, *values, *columns, *offsets;
    long long size;
    int by_column;
    if (!PyArg_ParseTuple(arguments, "OOLpOOO", &given, &marks, &size, &by_column, &values, &columns, &offsets) ||
        !require(size > 0, "impossible values")) {
        return NULL;
    }
    Resource *held = NULL;
    Memory matrix, out;
    if (!borrow(&held, given, PyBUF_SIMPLE, &matrix) || !borrow(&held, values, PyBUF_WRITABLE, &out)) {
        return release(held, NULL);
    }
    MarkedValues dense = {matrix.bytes, NULL, matrix.size / size, size, by_column};
    SparseTarget sparse = {.values = out.bytes, .value_count = out.size / size};
    int64_t mark_bytes = (dense.count + 7) / 8, offset_count = -1;
    bool parsed = borrow_items(&held, marks, PyBUF_SIMPLE, 1, &mark_bytes, &dense.marks) &&
                  borrow_items(&held, columns, PyBUF_WRITABLE, 4, &sparse.value_count, &sparse.columns) &&
                  write_numbers(&held, offsets, &offset_count, &sparse.offsets);
    sparse.rows = offset_count - 1;
    bool is_matrix = sparse.rows > 0 && dense.count % sparse.rows == 0 && dense.count / sparse.rows <= INT32_MAX;
    if (!parsed || !require(is_matrix, "the offsets do not match the rows")) return release(held, NULL);
    bool counted_rightly;
    Py_BEGIN_ALLOW_THREADS
    counted_rightly = sparsify(&dense, &sparse);
    Py_END_ALLOW_THREADS
    return release(held, require(counted_rightly, "the marks do not match the values") ? Py_NewRef(Py_None) : NULL);
}

static PyObject *py_marked_places(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *columns_object, *marks_object, *out_object;
    long long size;
    if (!PyArg_ParseTuple(arguments, "OLOO", &columns_object, &size, &marks_object, &out_object)) return NULL;
    if (!require(size == 2 || size == 4, "impossible columns")) return NULL;
    Resource *held = NULL;
    const void *columns;
    Memory marks;
    int64_t *out, count = -1;
    if (!borrow_items(&held, columns_object, PyBUF_SIMPLE, size, &count, &columns) ||
        !borrow(&held, marks_object, PyBUF_SIMPLE, &marks) || !write_numbers(&held, out_object, &count, &out)) {
        return release(held, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    count = marked_places(columns, size, count, marks, out);
    Py_END_ALLOW_THREADS
    return release(held, PyLong_FromLongLong(count));
}

static PyObject *py_interleave(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *tuple, *out_object;
    long long value_bytes;
    if (!PyArg_ParseTuple(arguments, "O!LO", &PyTuple_Type, &tuple, &value_bytes, &out_object)) return NULL;
    int64_t width = PyTuple_Size(tuple);
    if (!require(value_bytes > 0 && width > 0 && width <= LARGEST_CHUNK_BYTES / value_bytes, "impossible rows")) {
        return NULL;
    }
    Resource *held = NULL;
    const uint8_t **columns = allocate(&held, width, sizeof *columns);
    Memory memory;
    if (!columns || !borrow(&held, out_object, PyBUF_WRITABLE, &memory)) return release(held, NULL);
    uint8_t *out = memory.bytes;
    int64_t rows = memory.size / (width * value_bytes);
    for (int64_t i = 0; i < width; i++) {
        if (!borrow(&held, PyTuple_GetItem(tuple, i), PyBUF_SIMPLE, &memory)) return release(held, NULL);
        if (!require(memory.size == rows * value_bytes, "a column has the wrong length")) return release(held, NULL);
        columns[i] = memory.bytes;
    }
    Py_BEGIN_ALLOW_THREADS
    interleave(columns, width, rows, value_bytes, out);
    Py_END_ALLOW_THREADS
    return release(held, Py_NewRef(Py_None));
}

static PyObject *py_pad_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *values_object, *starts_object, *counts_object, *out_object;
    long long size;
    if (!PyArg_ParseTuple(arguments, "OOOLO", &values_object, &starts_object, &counts_object, &size, &out_object)) {
        return NULL;
    }
    Resource *held = NULL;
    Memory values, out;
    const int64_t *starts, *counts;
    int64_t rows = -1;
    if (!borrow(&held, values_object, PyBUF_SIMPLE, &values) || !borrow(&held, out_object, PyBUF_WRITABLE, &out) ||
        !read_numbers(&held, starts_object, &rows, &starts) || !read_numbers(&held, counts_object, &rows, &counts) ||
        !require(rows > 0 && size > 0, "impossible rows")) {
        return release(held, NULL);
    }
    bool in_bounds;
    Py_BEGIN_ALLOW_THREADS
    in_bounds = pad_rows(values, starts, counts, rows, size, out);
    Py_END_ALLOW_THREADS
    return release(held, PyBool_FromLong(in_bounds));
}

static bool borrow_picture(Resource **held, PyObject *object, int access, Picture *out) {
    Memory memory;
    if (!borrow(held, object, access | PyBUF_ND, &memory)) return false;
    const Py_buffer *view = &(*held)->view;
    bool is_picture = view->ndim == 3 && view->itemsize == 1 && memory.size > 0 && view->shape[2] <= 4;
    if (is_picture) *out = (Picture){memory.bytes, view->shape[0], view->shape[1], view->shape[2]};
    return require(is_picture && larger(out->height, out->width) <= 1 << 28, "impossible picture");
}

static PyObject *py_resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *from_object, *to_object;
    if (!PyArg_ParseTuple(arguments, "OO", &from_object, &to_object)) return NULL;
    Resource *held = NULL;
    Picture from, to;
    if (!borrow_picture(&held, from_object, PyBUF_SIMPLE, &from) ||
        !borrow_picture(&held, to_object, PyBUF_WRITABLE, &to) ||
        !require(from.channels == to.channels, "the channels differ")) {
        return release(held, NULL);
    }
    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = resize(from, to);
    Py_END_ALLOW_THREADS
    return release(held, has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory());
}

static PyObject *py_sort_with_places(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *values_object, *sorted_object, *places_object;
    if (!PyArg_ParseTuple(arguments, "OOO", &values_object, &sorted_object, &places_object)) return NULL;
    Resource *held = NULL;
    const int64_t *values;
    int64_t *sorted, *places, count = -1;
    if (!read_numbers(&held, values_object, &count, &values) ||
        !write_numbers(&held, sorted_object, &count, &sorted) ||
        !write_numbers(&held, places_object, &count, &places)) {
        return release(held, NULL);
    }
    bool fits;
    Py_BEGIN_ALLOW_THREADS
    fits = sort_with_places(values, count, sorted, places);
    Py_END_ALLOW_THREADS
    return release(held, PyBool_FromLong(fits));
}

/* This function keeps the GIL, because getting the GIL back may take longer than the work does. */
static PyObject *py_list_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *starts_object, *stops_object;
    long long chunk_entries;
    if (!PyArg_ParseTuple(arguments, "OOL", &starts_object, &stops_object, &chunk_entries)) return NULL;
    Resource *held = NULL;
    const int64_t *starts, *stops = NULL;
    int64_t ranges = -1;
    if (!require(chunk_entries > 0, "impossible chunks") || !read_numbers(&held, starts_object, &ranges, &starts) ||
        (stops_object != Py_None && !read_numbers(&held, stops_object, &ranges, &stops))) {
        return release(held, NULL);
    }
    int64_t count = list_chunks(starts, stops, ranges, chunk_entries, NULL);
    if (count > PY_SSIZE_T_MAX / 16) return release(held, PyErr_NoMemory());
    PyObject *listed = PyByteArray_FromStringAndSize(NULL, count * sizeof(int64_t));
    if (listed && count) list_chunks(starts, stops, ranges, chunk_entries, (int64_t *)PyByteArray_AsString(listed));
    return release(held, listed);
}

static PyObject *py_mix_lanes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *rows_object, *keys_object, *out_object;
    long long lanes, start;
    if (!PyArg_ParseTuple(arguments, "OOLLO", &rows_object, &keys_object, &lanes, &start, &out_object)) return NULL;
    Resource *held = NULL;
    const int64_t *rows, *keys;
    int64_t *out, count = -1;
    if (!require(0 < lanes && lanes <= INT32_MAX && start >= 0, "impossible lanes") ||
        !read_numbers(&held, rows_object, &count, &rows) || !read_numbers(&held, keys_object, &count, &keys) ||
        !write_numbers(&held, out_object, &count, &out)) {
        return release(held, NULL);
    }
    bool has_memory;
    Py_BEGIN_ALLOW_THREADS
    has_memory = mix_lanes(rows, (const uint64_t *)keys, count, lanes, start, out);
    Py_END_ALLOW_THREADS
    return release(held, has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory());
}

/* Writes each buffer at the offset in `numbers`. If the buffers are None, it creates files of those sizes instead. */
static PyObject *py_write_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *paths_object, *numbers_object, *buffers_object, *errors_object;
    if (!PyArg_ParseTuple(
            arguments, "O!OOO", &PyTuple_Type, &paths_object, &numbers_object, &buffers_object, &errors_object
        )) {
        return NULL;
    }
    Resource *held = NULL;
    const char **paths;
    const int64_t *numbers;
    const Memory *buffers = NULL;
    int64_t *errors, count, buffer_count;
    if (!parse_paths(&held, paths_object, &count, &paths) || !read_numbers(&held, numbers_object, &count, &numbers) ||
        !write_numbers(&held, errors_object, &count, &errors) ||
        (buffers_object != Py_None && !(parse_buffers(&held, buffers_object, &buffer_count, &buffers) &&
                                        require(buffer_count == count, "each path needs a buffer")))) {
        return release(held, NULL);
    }
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; i < count; i++) {
        errors[i] = buffers ? write_in_file(paths[i], numbers[i], buffers[i]) : create_file(paths[i], numbers[i]);
    }
    Py_END_ALLOW_THREADS
    return release(held, Py_NewRef(Py_None));
}

static PyMethodDef functions[] = {
    {"write_files", py_write_files, METH_VARARGS, NULL},
    {"run", py_run, METH_VARARGS, NULL},
    {"expand", py_expand, METH_VARARGS, NULL},
    {"sparsify", py_sparsify, METH_VARARGS, NULL},
    {"marked_places", py_marked_places, METH_VARARGS, NULL},
    {"interleave", py_interleave, METH_VARARGS, NULL},
    {"pad_rows", py_pad_rows, METH_VARARGS, NULL},
    {"resize", py_resize, METH_VARARGS, NULL},
    {"sort_with_places", py_sort_with_places, METH_VARARGS, NULL},
    {"list_chunks", py_list_chunks, METH_VARARGS, NULL},
    {"mix_lanes", py_mix_lanes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) {
    prepare_checksums();
    prepare_lz4();
    return PyModule_Create(&module);
}
