/* The steps of planning a read or an order that touch every row. Each step is a single call, because every call
 * releases the GIL and then has to wait for it. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum {
    /* With digits of this many bits, the table of counts stays in the processor's fastest cache. */
    MOST_DIGIT_BITS = 11,
    /* Fewer keys are quicker to sort by insertion alone. */
    FEWEST_FOR_RADIX = 48,
    /* Random keys are radix-sorted by this many more bits than it takes to count them. Few are then still out of
     * order. */
    SPARE_BITS = 5,
    SKIPPED_AT_ONCE = 16,
};

static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

/* A stable sort by `bits` bits, from bit `lowest` up. It sorts back and forth between the two arrays, and returns
 * the one that has the result. */
static uint64_t *radix_sort(uint64_t *from, uint64_t *to, int64_t count, int lowest, int bits) {
    for (int passes = (bits + MOST_DIGIT_BITS - 1) / MOST_DIGIT_BITS; passes > 0; passes--) {
        const int digit_bits = bits / passes;
        const uint32_t mask = (1u << digit_bits) - 1;
        uint32_t next[1 << MOST_DIGIT_BITS];
        memset(next, 0, (mask + 1) * sizeof *next);
        for (int64_t i = 0; i < count; i++) next[from[i] >> lowest & mask]++;
        for (uint32_t digit = 0, before = 0; digit <= mask; digit++) {
            uint32_t own = next[digit];
            next[digit] = before;
            before += own;
        }
        for (int64_t i = 0; i < count; i++) to[next[from[i] >> lowest & mask]++] = from[i];
        uint64_t *filled = to;
        to = from;
        from = filled;
        lowest += digit_bits;
        bits -= digit_bits;
    }
    return from;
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

    /* Each value is tagged with its position in its low bits. The two output arrays serve as the sort's working
     * memory. */
    uint64_t *tagged = (uint64_t *)sorted;
    for (int64_t i = 0; i < count; i++) tagged[i] = ((uint64_t)values[i] - (uint64_t)least) << place_bits | i;
    tagged = radix_sort(tagged, (uint64_t *)places, count, place_bits, value_bits);
    for (int64_t i = 0; i < count; i++) {
        uint64_t packed = tagged[i];
        sorted[i] = (int64_t)((packed >> place_bits) + (uint64_t)least);
        places[i] = packed & (((uint64_t)1 << place_bits) - 1);
    }
    return true;
}

int64_t list_chunks(const int64_t *starts, const int64_t *stops, int64_t ranges, int64_t chunk_entries, int64_t *out) {
    int64_t count = 0;
    uint64_t unlisted = 0; /* the first entry after the chunks so far */
    for (int64_t i = 0; i < ranges; i++) {
        while (!stops && i + SKIPPED_AT_ONCE < ranges && (uint64_t)starts[i + SKIPPED_AT_ONCE] < unlisted) {
            i += SKIPPED_AT_ONCE;
        }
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

static uint64_t *sort_random_keys(uint64_t *keys, uint64_t *spare, int64_t count) {
    int bits = count < FEWEST_FOR_RADIX ? 0 : bit_length(count) + SPARE_BITS;
    uint64_t *sorted = radix_sort(keys, spare, count, 64 - bits, bits);
    for (int64_t i = 1; i < count; i++) {
        uint64_t key = sorted[i];
        int64_t at = i;
        for (; at > 0 && sorted[at - 1] > key; at--) sorted[at] = sorted[at - 1];
        sorted[at] = key;
    }
    return sorted;
}

bool mix_lanes(const int64_t *rows, const uint64_t *keys, int64_t count, int64_t lanes, int64_t start, int64_t *out) {
    int64_t longest = count / lanes + 1;
    if (longest > INT32_MAX) return false;
    uint64_t *tagged = malloc(longest * sizeof *tagged);
    uint64_t *spare = malloc(longest * sizeof *spare);
    bool has_memory = tagged && spare;

    for (int64_t lane = 0; has_memory && lane < lanes; lane++) {
        int64_t first = (lane + lanes - start % lanes) % lanes;
        if (first >= count) continue;
        int64_t size = (count - first - 1) / lanes + 1;
        uint64_t position_mask = ((uint64_t)1 << bit_length(size - 1)) - 1;
        for (int64_t i = 0; i < size; i++) tagged[i] = (keys[i] & ~position_mask) | i;
        const uint64_t *sorted = sort_random_keys(tagged, spare, size);
        for (int64_t i = 0; i < size; i++) out[first + i * lanes] = rows[sorted[i] & position_mask];
        rows += size;
        keys += size;
    }
    free(tagged);
    free(spare);
    return has_memory;
}
