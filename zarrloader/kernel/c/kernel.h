/* What the kernel's files share. Only module.c knows Python, and nothing here knows fields or manifests. */
#ifndef ZARRLOADER_KERNEL_H
#define ZARRLOADER_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Defining PORTABLE leaves out every instruction that is particular to a processor, so that tests reach the rest. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define X86_64 1
#endif
/* Defining NO_AVX512 does the same for the processors that have only AVX2. */
#ifdef NO_AVX512
#define HAS_AVX512 false
#else
#define HAS_AVX512 __builtin_cpu_supports("avx512vbmi")
#endif

/* So that each caller compiles it for its own constants and instructions. */
#define INLINE static inline __attribute__((always_inline))

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static inline uint32_t uint32_at(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

typedef uint8_t Bytes32 __attribute__((vector_size(32), aligned(1), may_alias));

/* GCC's own memcpy takes two moves for 32 bytes, even where the processor needs only one. */
INLINE void copy_bytes(uint8_t *to, const uint8_t *from, int64_t size) {
    if (size == 32) *(Bytes32 *)to = *(const Bytes32 *)from;
    else memcpy(to, from, size);
}

typedef struct {
    uint8_t *bytes;
    int64_t size;
} Memory;

/* checksum.c */

void prepare_checksums(void);
/* The CRC-32C of the bytes so far, given that of the bytes before, which is 0 at first. */
uint32_t extend_checksum(uint32_t checksum, const uint8_t *bytes, size_t size);

/* scatter.c */

typedef enum { AS_STORED, UINT16_TO_INT32, INT32_TO_INT64 } Widening;

enum { TARGET_GUESSES = 512 };

/* Ranges of an array's entries, and where each goes. plan.py describes it. */
typedef struct {
    const int64_t *starts;
    const int64_t *stops; /* NULL if each range is one entry */
    const int64_t *places;
    int64_t ranges;
    int64_t entry_bytes;
    Widening widening;
    const Memory *targets;
    int64_t target_count;
    /* The table of boxes, if there is one. An entry is then a byte. */
    const int64_t *boxes;
    int64_t box_count;
    const int64_t *tile;
    int64_t tile_bytes;
    int64_t axes;

    /* Filled in by `prepare_placement`. */
    int64_t *target_edges; /* the place of each target's first entry, then the end of the last */
    int32_t guesses[TARGET_GUESSES];
    int guess_shift;
    bool streams;
} Placement;

void prepare_placement(Placement *placement);
/* Copies what is wanted of `size` decoded bytes, which begin `first_byte` into the array. False if out of bounds. */
bool scatter(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size);
/* The first range that reaches `entry` or lies after it. */
int64_t first_range_from(const Placement *placement, int64_t entry);
/* The address of `count` entries from `place` on. NULL unless they lie within one target. */
uint8_t *target_bytes(const Placement *placement, int64_t place, int64_t count);
/* Where an entry goes, if it is wanted once and as it is stored. Otherwise NULL. */
uint8_t *only_destination(const Placement *placement, int64_t entry);
/* Each thread calls this before another may look at what it has written. */
void finish_stores(void);

typedef struct {
    const uint8_t *values;
    const int32_t *columns;
    int64_t value_count;
    int64_t value_bytes;
    const int64_t *offsets;
    int64_t rows;
    int64_t width;
} SparseRows;

/* Writes the rows with their zeros. `blank` is one row of zeros, and is left so. False if out of bounds. */
bool expand(const SparseRows *sparse, uint8_t *blank, uint8_t *out);

/* Lists the places of the `columns`, of 2 or 4 bytes, that are 1 in `marks`. Returns how many; -1 if out of bounds. */
int64_t marked_places(const void *columns, int64_t size, int64_t count, Memory marks, int64_t *out);

/* Writes `width` columns of `rows` values each as rows. */
void interleave(const uint8_t *const *columns, int64_t width, int64_t rows, int64_t value_bytes, uint8_t *out);

/* Writes `counts[i]` values of `size` bytes from `starts[i]` on as row i, followed by zeros. False if out of bounds. */
bool pad_rows(Memory values, const int64_t *starts, const int64_t *counts, int64_t rows, int64_t size, Memory out);

/* boxes.c */

/* As many as NumPy has. */
enum { MOST_AXES = 64 };

static inline int64_t box_columns(int64_t axes) { return 2 + 4 * axes; }
/* A chunk without one was only read on the way to others. */
bool has_a_box(const Placement *placement, int64_t chunk);
/* `scatter` for a placement with boxes. The bytes lie within one chunk. */
bool scatter_to_boxes(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size);

/* blosc.c */

enum {
    BLOSC_HEADER_BYTES = 16,
    /* The room that decoding takes beyond a chunk's decoded bytes. */
    SLACK_BYTES = 64,
};

void prepare_lz4(void);
/* Whether a Blosc chunk has a header, and that gives these sizes. The other two functions rely on it. */
bool has_sizes(const uint8_t *chunk, int64_t stored_bytes, int64_t decoded_bytes);
/* Whether `scatter_lz4` can take the chunk. Blosc itself decodes any other. */
bool is_shuffled_lz4(const uint8_t *chunk);
/* Decodes the chunk by way of `room`, and scatters it. Returns its status. */
int scatter_lz4(const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room);

/* reading.c */

/* A chunk's status is one of these, or an errno. */
enum { DONE = 0, NOT_RUN = -1, MISMATCH = -2, UNDECODABLE = -3, OUT_OF_BOUNDS = -4 };

enum {
    /* What direct reads are aligned to, in memory and in the file. */
    PAGE_BYTES = 4096,
    /* The most that is read at once, unless a compressed chunk is larger. It fits the processor's cache. */
    READ_BYTES = 512 << 10,
    MOST_THREADS = 256,
};

typedef struct {
    int64_t file;
    int64_t offset;
    int64_t length;
    int64_t checksum;
    int64_t number;
} Chunk;

typedef struct {
    /* A chunk's `file` counts through one of these two, and the other is NULL. */
    const char **paths;
    const Memory *buffers;
    int64_t file_count;
    const Chunk *chunks;
    int32_t *statuses;
    int64_t chunk_count;
    int64_t chunk_entries;
    bool checksummed;
    bool compressed;
    bool direct;
    Placement placement;
} Job;

/* The signature of blosc_decompress_ctx. */
typedef int (*Decompress)(const void *from, void *to, size_t size, int threads);

typedef struct {
    Job *jobs;
    int64_t job_count;
    Decompress decompress;
    int threads;
    /* The threads to go up to while reads have to wait for a disk. */
    int depth;
    /* For each of those: room for stored bytes, then for decoded ones. Both are whole pages. */
    uint8_t *scratch;
    int64_t stored_room;
    int64_t decoded_room;
    /* Another thread sets this to call the work off. */
    const uint8_t *stop;
} Work;

typedef struct {
    /* Both are summed over the threads. */
    double reading_seconds;
    double decoding_seconds;
    bool waited_for_disk;
    bool direct_refused;
} Outcome;

Outcome run_work(const Work *work);

/* resizing.c */

typedef struct {
    uint8_t *bytes;
    int64_t height;
    int64_t width;
    int64_t channels;
} Picture;

/* Both have the same 1 to 4 channels, and at least one pixel. False if there is no memory. */
bool resize(Picture from, Picture to);

/* sparse.c */

/* A matrix, row after row or column after column, with a bit for each value that says whether it is kept. */
typedef struct {
    const uint8_t *values;
    const uint8_t *marks;
    int64_t count;
    int64_t value_bytes;
    bool by_column;
} MarkedValues;

typedef struct {
    uint8_t *values;
    int32_t *columns;
    int64_t value_count;
    int64_t *offsets;
    int64_t rows;
} SparseTarget;

/* The rows must divide the count. False unless exactly `value_count` values are marked. */
bool sparsify(const MarkedValues *dense, const SparseTarget *sparse);

/* files.c. Each gives DONE or an errno. */

int create_file(const char *path, int64_t size);
int write_in_file(const char *path, int64_t offset, Memory data);

/* sorting.c */

/* The values in ascending order, and where each was. False if a value and a position do not fit 64 bits. */
bool sort_with_places(const int64_t *values, int64_t count, int64_t *sorted, int64_t *places);
/* Counts the chunks that ascending ranges touch, and lists them if `out` is given. */
int64_t list_chunks(const int64_t *starts, const int64_t *stops, int64_t ranges, int64_t chunk_entries, int64_t *out);
/* See `mix_lanes` in plain.py. False if there is no memory. */
bool mix_lanes(const int64_t *rows, const uint64_t *keys, int64_t count, int64_t lanes, int64_t start, int64_t *out);

#endif
