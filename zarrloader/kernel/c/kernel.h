/* The declarations that the kernel's C files share.
 *
 * Only module.c knows about Python, and no file knows about fields or manifests. plain.py says in NumPy what each
 * function does. */
#ifndef ZARRLOADER_KERNEL_H
#define ZARRLOADER_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Defining PORTABLE leaves out all processor-specific instructions, so that tests can reach the generic code. */
#if defined(__x86_64__) && !defined(PORTABLE)
#define X86_64 1
#endif
/* Defining NO_AVX512 lets tests reach the code for processors that have only AVX2. */
#ifdef NO_AVX512
#define HAS_AVX512 false
#else
#define HAS_AVX512 __builtin_cpu_supports("avx512vbmi")
#endif

/* These functions are always inlined, so that each caller compiles them for its own constants and instruction set. */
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
/* Extends a CRC-32C by more bytes. `checksum` is that of the bytes before, or 0 at the start. */
uint32_t extend_checksum(uint32_t checksum, const uint8_t *bytes, size_t size);

/* scatter.c */

typedef enum { AS_STORED, UINT16_TO_INT32, INT32_TO_INT64 } Widening;

enum { TARGET_GUESSES = 512 };

/* The wanted ranges of an array's entries, and where each goes. See Placement and Ranges in plan.py. */
typedef struct {
    const int64_t *starts;
    const int64_t *stops; /* NULL if each range is one entry */
    const int64_t *places;
    int64_t ranges;
    int64_t entry_bytes;
    Widening widening;
    const Memory *targets;
    int64_t target_count;
    /* The table of boxes, or NULL. With boxes, an entry is one byte. */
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
/* Copies the wanted ones of `size` decoded bytes, which begin at `first_byte` of the array, to their targets.
 * Returns false if anything is out of bounds. */
bool scatter(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size);
/* The first range that contains `entry` or lies after it. */
int64_t first_range_from(const Placement *placement, int64_t entry);
/* The address of `count` entries from `place` on, or NULL if they do not lie within one target. */
uint8_t *target_bytes(const Placement *placement, int64_t place, int64_t count);
/* The address that an entry goes to, if it is wanted exactly once and needs no widening. Otherwise NULL. */
uint8_t *only_destination(const Placement *placement, int64_t entry);
/* Each thread must call this before another thread reads what it has written, because of the streaming stores. */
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

/* Writes sparse rows as dense ones. `blank` is one row of zeros to work in. Returns false if out of bounds. */
bool expand(const SparseRows *sparse, uint8_t *blank, uint8_t *out);

/* Lists the positions of those `columns`, of 2 or 4 bytes each, that are 1 in `marks`. Returns how many there are,
 * or -1 if a column is out of bounds. */
int64_t marked_places(const void *columns, int64_t size, int64_t count, Memory marks, int64_t *out);

/* Writes `width` columns, of `rows` values each, as the rows of a matrix. */
void interleave(const uint8_t *const *columns, int64_t width, int64_t rows, int64_t value_bytes, uint8_t *out);

/* Writes `counts[i]` values of `size` bytes from `starts[i]` on as row i, followed by zeros. False if out of bounds. */
bool pad_rows(Memory values, const int64_t *starts, const int64_t *counts, int64_t rows, int64_t size, Memory out);

/* boxes.c */

/* The most axes that a NumPy array can have. */
enum { MOST_AXES = 64 };

static inline int64_t box_columns(int64_t axes) { return 2 + 4 * axes; }
/* Whether any box overlaps the chunk. If none does, the chunk was fetched only because it lies between others. */
bool has_a_box(const Placement *placement, int64_t chunk);
/* `scatter` for a placement with boxes. The bytes lie within one chunk. */
bool scatter_to_boxes(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size);

/* blosc.c */

enum {
    BLOSC_HEADER_BYTES = 16,
    /* The memory that decoding needs beyond a chunk's decoded bytes. */
    SLACK_BYTES = 64,
};

void prepare_lz4(void);
/* Whether a Blosc chunk has a header that gives these sizes. Call this before the next two functions. */
bool has_sizes(const uint8_t *chunk, int64_t stored_bytes, int64_t decoded_bytes);
/* Whether `scatter_lz4` can decode the chunk. Any other chunk is decoded by Blosc itself. */
bool is_shuffled_lz4(const uint8_t *chunk);
/* Decodes the chunk, with `room` as working memory, and scatters it. Returns the chunk's status. */
int scatter_lz4(const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room);

/* reading.c */

/* A chunk's status is one of these, or an errno. */
enum { DONE = 0, NOT_RUN = -1, MISMATCH = -2, UNDECODABLE = -3, OUT_OF_BOUNDS = -4 };

enum {
    /* The alignment that direct reads need, both in memory and in the file. */
    PAGE_BYTES = 4096,
    /* The most that is read at once, unless a compressed chunk is larger. This much fits the processor's cache. */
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
    /* A chunk's `file` is an index into one of these two arrays. The other array is NULL. */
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
    /* The number of threads may grow to this while reads have to wait for a disk. */
    int depth;
    /* Working memory for each of those threads: `stored_room` bytes and then `decoded_room` bytes, both whole pages. */
    uint8_t *scratch;
    int64_t stored_room;
    int64_t decoded_room;
    /* Another thread sets this flag to cancel the work. */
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

/* Both pictures have the same 1 to 4 channels, and at least one pixel. Returns false if memory runs out. */
bool resize(Picture from, Picture to);

/* sparse.c */

/* A matrix, stored by rows or by columns, with a bit for each value that says whether to keep it. */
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

/* `rows` must divide the matrix's `count`. Returns false unless exactly `value_count` values are marked. */
bool sparsify(const MarkedValues *dense, const SparseTarget *sparse);

/* files.c. Each function returns DONE or an errno. */

int create_file(const char *path, int64_t size);
int write_in_file(const char *path, int64_t offset, Memory data);

/* sorting.c */

/* Sorts the values, and gives the position that each had. Returns false if a value and a position do not fit in 64
 * bits together. */
bool sort_with_places(const int64_t *values, int64_t count, int64_t *sorted, int64_t *places);
/* Counts the chunks that ascending ranges touch, and lists them if `out` is given. */
int64_t list_chunks(const int64_t *starts, const int64_t *stops, int64_t ranges, int64_t chunk_entries, int64_t *out);
/* See `mix_lanes` in plain.py. Returns false if memory runs out. */
bool mix_lanes(const int64_t *rows, const uint64_t *keys, int64_t count, int64_t lanes, int64_t start, int64_t *out);

#endif
