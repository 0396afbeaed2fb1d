/* The steps of planning that touch every row. Each is one call, because each call gives the GIL away. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

/* The counts of one digit stay in the fastest cache. */
enum { MOST_DIGIT_BITS = 11 };

static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

/* One stable pass of a radix sort. `counts` has room for every digit. */
static void sort_by_digit(const uint64_t *from, uint64_t *to, int64_t count, int shift, int bits, uint32_t *counts) {
    const uint64_t digits = (uint64_t)1 << bits;
    memset(counts, 0, digits * sizeof *counts);
    for (int64_t i = 0; i < count; i++) counts[from[i] >> shift & (digits - 1)]++;
    uint32_t before = 0;
    for (uint64_t digit = 0; digit < digits; digit++) {
        uint32_t own = counts[digit];
        counts[digit] = before;
        before += own;
    }
    for (int64_t i = 0; i < count; i++) to[counts[from[i] >> shift & (digits - 1)]++] = from[i];
}

bool sort_with_places(const int64_t *values, int64_t count, int64_t *sorted, int64_t *places) {
    if (count == 0) return true;
    int64_t least = values[0], most = values[0];
    for (int64_t i = 1; i < count; i++) {
        least = smaller(least, values[i]);
        most = larger(most, values[i]);
    }
    int value_bits = bit_length((uint64_t)most - (uint64_t)least);
    int place_bits = bit_length(count - 1);
    if (count > UINT32_MAX || value_bits + place_bits > 63) return false;

    /* A value carries its place in its low bits, and the two results take turns as room for the passes. */
    uint64_t *from = (uint64_t *)sorted, *to = (uint64_t *)places;
    for (int64_t i = 0; i < count; i++) from[i] = ((uint64_t)values[i] - (uint64_t)least) << place_bits | i;
    int passes = (value_bits + MOST_DIGIT_BITS - 1) / MOST_DIGIT_BITS;
    uint32_t counts[1 << MOST_DIGIT_BITS];
    for (int pass = 0; pass < passes; pass++) {
        int digit_bits = (value_bits + passes - 1) / passes;
        sort_by_digit(from, to, count, place_bits + pass * digit_bits, digit_bits, counts);
        uint64_t *filled = to;
        to = from;
        from = filled;
    }
    for (int64_t i = 0; i < count; i++) {
        uint64_t packed = from[i];
        sorted[i] = (int64_t)((packed >> place_bits) + (uint64_t)least);
        places[i] = packed & (((uint64_t)1 << place_bits) - 1);
    }
    return true;
}

int64_t list_chunks(const int64_t *starts, const int64_t *stops, int64_t ranges, int64_t chunk_entries, int64_t *out) {
    int64_t count = 0;
    uint64_t unlisted = 0; /* the first entry after the chunks so far */
    for (int64_t i = 0; i < ranges; i++) {
        if (starts[i] < 0 || (stops && stops[i] <= starts[i])) continue;
        uint64_t last = stops ? stops[i] - 1 : starts[i];
        if (last < unlisted) continue;
        uint64_t first = (uint64_t)starts[i] > unlisted ? (uint64_t)starts[i] : unlisted;
        uint64_t first_chunk = first / chunk_entries, end_chunk = last / chunk_entries + 1;
        for (uint64_t chunk = first_chunk; out && chunk < end_chunk; chunk++) *out++ = chunk;
        count += end_chunk - first_chunk;
        unlisted = end_chunk * chunk_entries;
    }
    return count;
}

/* Random keys are nearly in order once they are sorted by as many top bits as it takes to count them. */
static void sort_random_keys(const uint64_t *keys, uint64_t *sorted, int64_t count, uint32_t *counts) {
    int bits = larger(1, bit_length(count - 1));
    sort_by_digit(keys, sorted, count, 64 - bits, bits, counts);
    for (int64_t i = 1; i < count; i++) {
        uint64_t key = sorted[i];
        int64_t at = i;
        for (; at > 0 && sorted[at - 1] > key; at--) sorted[at] = sorted[at - 1];
        sorted[at] = key;
    }
}

bool mix_lanes(const int64_t *rows, const uint64_t *keys, int64_t count, int64_t lanes, int64_t start, int64_t *out) {
    int64_t longest = count / lanes + 1;
    if (longest > INT32_MAX) return false;
    uint64_t *tagged = malloc(longest * sizeof *tagged);
    uint64_t *sorted = malloc(longest * sizeof *sorted);
    uint32_t *counts = malloc(2 * longest * sizeof *counts);
    bool has_memory = tagged && sorted && counts;

    for (int64_t lane = 0; has_memory && lane < lanes; lane++) {
        int64_t first = (lane + lanes - start % lanes) % lanes;
        if (first >= count) continue;
        int64_t size = (count - first - 1) / lanes + 1;
        uint64_t position_mask = ((uint64_t)1 << bit_length(size - 1)) - 1;
        for (int64_t i = 0; i < size; i++) tagged[i] = (keys[i] & ~position_mask) | i;
        sort_random_keys(tagged, sorted, size, counts);
        for (int64_t i = 0; i < size; i++) out[first + i * lanes] = rows[sorted[i] & position_mask];
        rows += size;
        keys += size;
    }
    free(tagged);
    free(sorted);
    free(counts);
    return has_memory;
}
