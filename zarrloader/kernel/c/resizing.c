/* Resizes pictures bilinearly with antialiasing, first across and then down. It rounds as Pillow does, and so gives
 * the same pixels. */
#include <stdlib.h>

#include "kernel.h"

/* Weights are fixed-point numbers with this many bits after the point. */
enum { FRACTION_BITS = 22, HALF = 1 << (FRACTION_BITS - 1) };

/* A vector of a pixel's channels, and of whatever follows them in memory. The compiler chooses the instructions. */
typedef uint32_t Lanes __attribute__((vector_size(16), aligned(4), may_alias));

/* Along one axis, new pixel i is a weighted sum of `taps` old ones from `firsts[i]` on. */
typedef struct {
    int64_t taps;
    int64_t *firsts;
    uint32_t *weights;
} Filter;

static double triangle(double distance) {
    return distance <= -1 || distance >= 1 ? 0 : 1 - __builtin_fabs(distance);
}

/* The filter's arrays are NULL if memory runs out. */
static Filter new_filter(int64_t old_size, int64_t new_size) {
    double scale = (double)old_size / new_size, reach = scale > 1 ? scale : 1, narrowing = 1 / reach;
    int64_t taps = smaller(old_size, (int64_t)(2 * reach) + 1);
    Filter filter = {taps, calloc(new_size, sizeof(int64_t)), calloc(new_size * taps, sizeof(uint32_t))};
    for (int64_t i = 0; filter.firsts && filter.weights && i < new_size; i++) {
        double centre = (i + 0.5) * scale, total = 0;
        int64_t first = filter.firsts[i] = smaller(larger(0, centre - reach + 0.5), old_size - taps);
        for (int64_t tap = 0; tap < taps; tap++) total += triangle((first + tap - centre + 0.5) * narrowing);
        for (int64_t tap = 0; tap < taps; tap++) {
            double weight = triangle((first + tap - centre + 0.5) * narrowing) / total;
            filter.weights[i * taps + tap] = 0.5 + weight * (1 << FRACTION_BITS);
        }
    }
    return filter;
}

typedef struct {
    Picture from, to;
    Filter across, down;
    /* These are rows of 32-bit values. Each has room for one more `Lanes` at its end. */
    /* Two rows of `from`. */
    uint32_t *old_rows;
    /* The latest rows that were resized across: as many as one new row needs, and one more. */
    uint32_t *ring;
    uint32_t *sums;
} Resizing;

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t row_room(Picture picture) { return picture.width * picture.channels + 4; }

INLINE uint32_t *in_ring(Resizing job, int64_t row) { return job.ring + row % (job.down.taps + 1) * row_room(job.to); }

/* Rounded weights may add up to more than 1, so sums are cut at 255. */
INLINE void store_pixel(uint32_t *place, Lanes sum) {
    sum >>= FRACTION_BITS;
    *(Lanes *)place = (sum | (Lanes)(sum > 255)) & 255;
}

/* Resizes two rows at a time, so that each weight is loaded once for both. */
INLINE void resize_across(Resizing job, int64_t row) {
    int64_t channels = job.from.channels, values = job.from.width * channels, room = row_room(job.from);
    for (int64_t each = 0; each < 2; each++) {
        const uint8_t *restrict bytes = job.from.bytes + smaller(row + each, job.from.height - 1) * values;
        for (int64_t i = 0; i < values; i++) job.old_rows[each * room + i] = bytes[i];
    }
    uint32_t *upper_out = in_ring(job, row), *lower_out = in_ring(job, row + 1);
    const uint32_t *weight = job.across.weights;
    for (int64_t x = 0; x < job.to.width; x++) {
        const uint32_t *old = job.old_rows + job.across.firsts[x] * channels;
        Lanes upper = {HALF, HALF, HALF, HALF}, lower = upper;
        for (int64_t tap = 0; tap < job.across.taps; tap++, weight++, old += channels) {
            upper += *(const Lanes *)old * *weight;
            lower += *(const Lanes *)(old + room) * *weight;
        }
        store_pixel(upper_out + x * channels, upper);
        store_pixel(lower_out + x * channels, lower);
    }
}

INLINE void resize_rows(Resizing job) {
    int64_t values = job.to.width * job.to.channels, taps = job.down.taps, next_row = 0;
    uint32_t *restrict sums = job.sums;
    for (int64_t y = 0; y < job.to.height; y++) {
        int64_t first = job.down.firsts[y];
        for (; next_row < first + taps; next_row += 2) resize_across(job, next_row);
        for (int64_t i = 0; i < values; i++) sums[i] = HALF;
        for (int64_t tap = 0; tap < taps; tap++) {
            const uint32_t *row = in_ring(job, first + tap), weight = job.down.weights[y * taps + tap];
            for (int64_t i = 0; i < values; i++) sums[i] += row[i] * weight;
        }
        uint8_t *out = job.to.bytes + y * values;
        for (int64_t i = 0; i < values; i++) out[i] = sums[i] >> FRACTION_BITS > 255 ? 255 : sums[i] >> FRACTION_BITS;
    }
}

#ifdef X86_64
__attribute__((target("avx2"))) static void resize_rows_with_avx2(Resizing job) { resize_rows(job); }
#endif

static void resize_rows_for_this_processor(Resizing job) {
#ifdef X86_64
    if (__builtin_cpu_supports("avx2")) return resize_rows_with_avx2(job);
#endif
    resize_rows(job);
}

bool resize(Picture from, Picture to) {
    Resizing job = {
        .from = from, .to = to, .across = new_filter(from.width, to.width), .down = new_filter(from.height, to.height)};
    int64_t ring_values = (job.down.taps + 1) * row_room(to);
    job.old_rows = calloc(2 * row_room(from) + ring_values + row_room(to), sizeof(uint32_t));
    bool has_memory = job.old_rows && job.across.firsts && job.across.weights && job.down.firsts && job.down.weights;
    if (has_memory) {
        job.ring = job.old_rows + 2 * row_room(from);
        job.sums = job.ring + ring_values;
        resize_rows_for_this_processor(job);
    }
    void *allocated[] = {job.old_rows, job.across.firsts, job.across.weights, job.down.firsts, job.down.weights};
    for (size_t i = 0; i < sizeof allocated / sizeof *allocated; i++) free(allocated[i]);
    return has_memory;
}
