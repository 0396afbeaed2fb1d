/* Copies decoded bytes to their places in batches, which is called scattering. The loops that expand sparse rows,
 * interleave columns and pad ragged rows are here too. */
#include <string.h>

#include "kernel.h"

#ifdef X86_64
#include <immintrin.h>
#endif

enum {
    LINE = 64,
    /* If all targets together are smaller than this, they may stay in the processor's cache until they are used.
     * Larger ones are written with streaming stores, which bypass the cache. */
    STREAMED_BYTES = 4 << 20,
    /* A shorter copy is not streamed, because it consists mostly of the two partial cache lines at its ends. */
    SHORTEST_STREAM = 4 * LINE,
    /* The partial cache lines of a range are prefetched this many ranges ahead. */
    PREFETCH_AHEAD = 8,
};

/* Copying. `size` counts the bytes that are written. If `widens`, uint16 becomes int32, so half as many are read. */

static inline void copy_plainly(uint8_t *to, const uint8_t *from, size_t size, bool widens) {
    if (!widens) {
        memcpy(to, from, size);
        return;
    }
    for (size_t i = 0; i < size / 4; i++) {
        uint16_t narrow;
        memcpy(&narrow, from + i * sizeof narrow, sizeof narrow);
        int32_t wide = narrow;
        memcpy(to + i * sizeof wide, &wide, sizeof wide);
    }
}

#ifdef X86_64

/* On AMD's processors from Zen 4 on, streaming part of a cache line is faster than fetching that line. */
static inline bool streams_ends(void) { return HAS_AVX512 && __builtin_cpu_is("amd"); }

static inline void copy_end(uint8_t *to, const uint8_t *from, size_t size, bool widens) {
    if (!streams_ends() || ((uintptr_t)to | size) % 4) {
        copy_plainly(to, from, size, widens);
        return;
    }
    for (size_t done = 0; done < size; done += 4) {
        int word;
        copy_plainly((uint8_t *)&word, from + (done >> widens), 4, widens);
        _mm_stream_si32((int *)(to + done), word);
    }
}

/* Copies with streaming stores, which save reading each cache line from memory first. Stores of less than 32 bytes
 * would take twice as long. */
__attribute__((target("avx2"))) static void stream(uint8_t *to, const uint8_t *from, size_t size, bool widens) {
    size_t done = -(uintptr_t)to % LINE;
    copy_end(to, from, done, widens);
    for (; done + LINE <= size; done += LINE) {
        for (size_t at = done; at < done + LINE; at += sizeof(__m256i)) {
            const __m256i half = widens ? _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(from + at / 2)))
                                        : _mm256_loadu_si256((const __m256i *)(from + at));
            _mm256_stream_si256((__m256i *)(to + at), half);
        }
    }
    copy_end(to + done, from + (done >> widens), size - done, widens);
}

static bool is_worth_streaming(int64_t bytes) { return bytes >= STREAMED_BYTES && __builtin_cpu_supports("avx2"); }

void finish_stores(void) { _mm_sfence(); }

#else

#define stream copy_plainly

static inline bool streams_ends(void) { return false; }

static bool is_worth_streaming(int64_t bytes) { return bytes >= STREAMED_BYTES; }

void finish_stores(void) {}

#endif

static inline void copy(uint8_t *to, const uint8_t *from, size_t size, bool streams) {
    /* Labels and sparse values are so short that a call of memcpy would take longer than the copy. */
    if (size == 4) memcpy(to, from, 4);
    else if (size == 8) memcpy(to, from, 8);
    else if (streams && size >= SHORTEST_STREAM) stream(to, from, size, false);
    else memcpy(to, from, size);
}

static inline void copy_uint16_as_int32(uint8_t *to, const uint8_t *from, int64_t count, bool streams) {
    if (streams && 4 * count >= SHORTEST_STREAM && (uintptr_t)to % 4 == 0) stream(to, from, 4 * count, true);
    else copy_plainly(to, from, 4 * count, true);
}

static inline void copy_int32_as_int64(uint8_t *to, const uint8_t *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int32_t narrow;
        memcpy(&narrow, from + i * sizeof narrow, sizeof narrow);
        int64_t wide = narrow;
        memcpy(to + i * sizeof wide, &wide, sizeof wide);
    }
}

/* Places */

static inline int64_t growth_of(const Placement *placement) { return placement->widening == AS_STORED ? 1 : 2; }

static inline int64_t stop_of(const Placement *placement, int64_t range) {
    return placement->stops ? placement->stops[range] : placement->starts[range] + 1;
}

void prepare_placement(Placement *placement) {
    int64_t *edges = placement->target_edges;
    int64_t wide_bytes = placement->entry_bytes * growth_of(placement);
    edges[0] = 0;
    for (int64_t i = 0; i < placement->target_count; i++) {
        edges[i + 1] = edges[i] + placement->targets[i].size / wide_bytes;
    }
    int64_t end = edges[placement->target_count];
    placement->streams = is_worth_streaming(end * wide_bytes);

    /* A table gives, for the top bits of a place, its target or one shortly before that. This saves a search for
     * each row. */
    placement->guess_shift = 0;
    while (end >> placement->guess_shift >= TARGET_GUESSES) placement->guess_shift++;
    int32_t target = 0;
    for (int64_t guess = 0; guess << placement->guess_shift < end; guess++) {
        while (edges[target + 1] <= guess << placement->guess_shift) target++;
        placement->guesses[guess] = target;
    }
}

inline uint8_t *target_bytes(const Placement *placement, int64_t place, int64_t count) {
    const int64_t *edges = placement->target_edges;
    if (place < 0 || place >= edges[placement->target_count] || count <= 0) return NULL;
    int64_t target = placement->guesses[place >> placement->guess_shift];
    while (edges[target + 1] <= place) target++;
    if (count > edges[target + 1] - place) return NULL;
    return placement->targets[target].bytes + (place - edges[target]) * placement->entry_bytes * growth_of(placement);
}

int64_t first_range_from(const Placement *placement, int64_t entry) {
    int64_t low = 0, high = placement->ranges;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        bool before = placement->stops ? placement->stops[middle] <= entry : placement->starts[middle] < entry;
        if (before) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* A cache line that is only partly written has to be read first, so it is prefetched while other rows are copied. */
static inline void prefetch_ends(const Placement *placement, int64_t range) {
    const int64_t count = placement->stops ? (uint64_t)placement->stops[range] - placement->starts[range] : 1;
    const uint8_t *first = target_bytes(placement, placement->places[range], count);
    if (!first) return;
    const uint8_t *end = first + count * placement->entry_bytes * growth_of(placement);
    const bool is_short = end - first < SHORTEST_STREAM;
    const int streamed_unit = streams_ends() ? 4 : LINE;
    if (is_short || (uintptr_t)first & (streamed_unit - 1)) __builtin_prefetch(first, 1);
    if (is_short || (uintptr_t)end & (streamed_unit - 1)) __builtin_prefetch(end - 1, 1);
}

bool scatter(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size) {
    if (placement->boxes) return scatter_to_boxes(placement, bytes, first_byte, size);
    const int64_t entry_bytes = placement->entry_bytes;
    const int64_t end_byte = first_byte + size;
    const int64_t end_entry = (end_byte + entry_bytes - 1) / entry_bytes;
    const int64_t most_entries = INT64_MAX / entry_bytes;

    int64_t range = first_range_from(placement, first_byte / entry_bytes);
    for (; range < placement->ranges && placement->starts[range] < end_entry; range++) {
        if (placement->streams && range + PREFETCH_AHEAD < placement->ranges) {
            prefetch_ends(placement, range + PREFETCH_AHEAD);
        }
        int64_t start = placement->starts[range];
        int64_t stop = stop_of(placement, range);
        if (start < 0 || stop < start || stop > most_entries) return false;

        /* A range may begin before these bytes and end after them. */
        int64_t low = larger(start * entry_bytes, first_byte);
        int64_t high = smaller(stop * entry_bytes, end_byte);
        if (high <= low) continue;
        uint8_t *to = target_bytes(placement, placement->places[range], stop - start);
        if (!to) return false;
        to += (low - start * entry_bytes) * growth_of(placement);
        const uint8_t *from = bytes + (low - first_byte);

        switch (placement->widening) {
        case AS_STORED: copy(to, from, high - low, placement->streams); break;
        case UINT16_TO_INT32: copy_uint16_as_int32(to, from, (high - low) / 2, placement->streams); break;
        case INT32_TO_INT64: copy_int32_as_int64(to, from, (high - low) / 4); break;
        }
    }
    return true;
}

uint8_t *only_destination(const Placement *placement, int64_t entry) {
    int64_t range = first_range_from(placement, entry);
    if (placement->boxes || placement->widening != AS_STORED || range == placement->ranges) return NULL;
    int64_t start = placement->starts[range];
    if (start < 0 || start > entry) return NULL;
    int64_t stop = stop_of(placement, range);
    bool wanted_again = range + 1 < placement->ranges && placement->starts[range + 1] <= entry;
    if (stop <= entry || wanted_again) return NULL;
    uint8_t *first = target_bytes(placement, placement->places[range], stop - start);
    return first ? first + (entry - start) * placement->entry_bytes : NULL;
}

/* Sparse rows */

bool expand(const SparseRows *sparse, uint8_t *blank, uint8_t *out) {
    const int64_t value_bytes = sparse->value_bytes;
    const int64_t row_bytes = sparse->width * value_bytes;
    const bool streams = is_worth_streaming(sparse->rows * row_bytes);
    static const uint8_t zero[32];
    if (value_bytes > (int64_t)sizeof zero) return false;

    /* Each row is built in the cache and then written once. Zeroing the output first would visit its memory twice. */
    for (int64_t row = 0; row < sparse->rows; row++) {
        int64_t start = sparse->offsets[row], stop = sparse->offsets[row + 1];
        if (start < 0 || stop < start || stop > sparse->value_count) return false;
        for (int64_t i = start; i < stop; i++) {
            int64_t column = sparse->columns[i];
            if (column < 0 || column >= sparse->width) return false;
            copy(blank + column * value_bytes, sparse->values + i * value_bytes, value_bytes, false);
        }
        copy(out + row * row_bytes, blank, row_bytes, streams);
        for (int64_t i = start; i < stop; i++) copy(blank + sparse->columns[i] * value_bytes, zero, value_bytes, false);
    }
    finish_stores();
    return true;
}

static inline int64_t marked_of_size(const void *columns, int64_t size, int64_t count, Memory marks, int64_t *out) {
    int64_t found = 0;
    for (int64_t place = 0; place < count; place++) {
        const uint64_t column = size == 2 ? ((const uint16_t *)columns)[place] : ((const uint32_t *)columns)[place];
        if (column >= (uint64_t)marks.size) return -1;
        /* This avoids a branch that could not be predicted. A place that is not wanted is overwritten by the next
         * one. */
        out[found] = place;
        found += marks.bytes[column] & 1;
    }
    return found;
}

int64_t marked_places(const void *columns, int64_t size, int64_t count, Memory marks, int64_t *out) {
    return size == 2 ? marked_of_size(columns, 2, count, marks, out) : marked_of_size(columns, 4, count, marks, out);
}

/* Columns to rows */

enum { TILE_BYTES = 16 << 10, SHORTEST_TILE = 16 };

static inline void interleave_tiles(
    const uint8_t *const *columns, int64_t width, int64_t rows, int64_t size, uint8_t *out
) {
    const int64_t row_bytes = width * size;
    /* Rows are filled in groups, each of which stays in the processor's cache until all columns have been written to
     * it. */
    const int64_t tile = larger(SHORTEST_TILE, TILE_BYTES / row_bytes);
    for (int64_t start = 0; start < rows; start += tile) {
        const int64_t stop = smaller(rows, start + tile);
        for (int64_t column = 0; column < width; column++) {
            const uint8_t *from = columns[column];
            uint8_t *to = out + column * size;
            /* The processor cannot prefetch so many columns by itself, so each column prefetches its share of the
             * next group. */
            const int64_t share = (smaller(rows, stop + tile) - stop) * size;
            for (int64_t byte = 0; byte < share; byte += LINE) {
                __builtin_prefetch(from + stop * size + byte);
                __builtin_prefetch(out + stop * row_bytes + column * share + byte, 1);
            }
            for (int64_t row = start; row < stop; row++) memcpy(to + row * row_bytes, from + row * size, size);
        }
    }
}

void interleave(const uint8_t *const *columns, int64_t width, int64_t rows, int64_t value_bytes, uint8_t *out) {
    /* A size that the compiler knows makes each copy one instruction. */
    switch (value_bytes) {
        case 1: interleave_tiles(columns, width, rows, 1, out); break;
        case 2: interleave_tiles(columns, width, rows, 2, out); break;
        case 4: interleave_tiles(columns, width, rows, 4, out); break;
        case 8: interleave_tiles(columns, width, rows, 8, out); break;
        default: interleave_tiles(columns, width, rows, value_bytes, out);
    }
}

/* Ragged rows to padded ones */

bool pad_rows(Memory values, const int64_t *starts, const int64_t *counts, int64_t rows, int64_t size, Memory out) {
    const int64_t available = values.size / size, width = out.size / rows / size;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t start = starts[row], count = counts[row];
        if (start < 0 || count < 0 || count > width || start > available - count) return false;
        uint8_t *to = out.bytes + row * width * size;
        if (count) memcpy(to, values.bytes + start * size, count * size);
        memset(to + count * size, 0, (width - count) * size);
    }
    return true;
}
