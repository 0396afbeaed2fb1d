/* Copies the decoded bytes of a tile to the boxes that overlap it. BoxTable in plan.py describes the boxes. */
#include "kernel.h"

/* Far more than any real size, and small enough that a sum of a few such sizes does not overflow. */
#define LARGEST_SIZE ((int64_t)1 << 48)

/* The part that a tile and a box have in common. The steps are in bytes, and so is the count of the last axis. */
typedef struct {
    int axes;
    int64_t counts[MOST_AXES], tile_steps[MOST_AXES], target_steps[MOST_AXES];
    int64_t first_in_tile;
    uint8_t *target;
} Overlap;

static bool are_sizes(const int64_t *numbers, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (numbers[i] < 0 || numbers[i] > LARGEST_SIZE) return false;
    }
    return true;
}

/* Fills in `overlap`. Returns false if the box does not touch the tile, or does not fit its target. */
static bool find_overlap(const Placement *placement, int64_t box, int64_t chunk, Overlap *overlap) {
    const int axes = overlap->axes = placement->axes;
    if (box < 0 || box >= placement->box_count) return false;
    const int64_t *line = placement->boxes + box * box_columns(axes), *tile = placement->tile;
    const int64_t *grid = line + 2, *starts = grid + axes, *sizes = starts + axes, *room = sizes + axes;
    if (!are_sizes(line, box_columns(axes)) || chunk < line[0]) return false;

    int64_t number = chunk - line[0], place = line[1], span = 1, tile_step = 1, target_step = 1;
    overlap->first_in_tile = 0;
    for (int axis = axes - 1; axis >= 0; axis--) {
        if (!grid[axis] || grid[axis] > LARGEST_SIZE / tile[axis] || sizes[axis] > room[axis]) return false;
        const int64_t corner = number % grid[axis] * tile[axis];
        const int64_t low = larger(corner, starts[axis]);
        const int64_t count = smaller(corner + tile[axis], starts[axis] + sizes[axis]) - low;
        if (count <= 0 || room[axis] > LARGEST_SIZE / target_step) return false;
        overlap->counts[axis] = count;
        overlap->tile_steps[axis] = tile_step;
        overlap->target_steps[axis] = target_step;
        overlap->first_in_tile += (low - corner) * tile_step;
        place += (low - starts[axis]) * target_step;
        span += (count - 1) * target_step;
        number /= grid[axis];
        tile_step *= tile[axis];
        target_step *= room[axis];
    }
    return number == 0 && (overlap->target = target_bytes(placement, place, span)) != NULL;
}

/* Lines that follow each other in both the tile and the target are copied as one. */
static void join_lines(Overlap *overlap) {
    for (int last = overlap->axes - 1; last > 0; last = --overlap->axes - 1) {
        const int64_t length = overlap->counts[last];
        if (length != overlap->tile_steps[last - 1] || length != overlap->target_steps[last - 1]) return;
        overlap->counts[last - 1] *= length;
    }
}

/* Copies the lines of the last two axes in parts of a fixed size. A line's last part may overlap the part before it. */
INLINE void copy_in_parts(const Overlap *overlap, uint8_t *to, const uint8_t *from, int64_t part) {
    const int axis = overlap->axes - 2;
    const int64_t length = overlap->counts[axis + 1], step = overlap->tile_steps[axis];
    const int64_t target_step = overlap->target_steps[axis], plane_bytes = overlap->counts[axis] * target_step;
    for (int64_t lines = overlap->counts[axis]; lines; lines--, to += target_step, from += step) {
        /* The tile below this one will write there. */
        __builtin_prefetch((const void *)((uintptr_t)to + plane_bytes), 1);
        for (int64_t done = 0; done < length - part; done += part) copy_bytes(to + done, from + done, part);
        copy_bytes(to + length - part, from + length - part, part);
    }
}

/* A tile's lines are so short that calling memcpy for each would take longer than the copying itself. */
INLINE void copy_plane(const Overlap *overlap, uint8_t *to, const uint8_t *from) {
    const int64_t length = overlap->counts[overlap->axes - 1];
    if (length > 256) copy_in_parts(overlap, to, from, length);
    else if (length >= 32) copy_in_parts(overlap, to, from, 32);
    else if (length >= 16) copy_in_parts(overlap, to, from, 16);
    else if (length >= 8) copy_in_parts(overlap, to, from, 8);
    else if (length >= 4) copy_in_parts(overlap, to, from, 4);
    else copy_in_parts(overlap, to, from, 1);
}

#ifdef X86_64
__attribute__((target("avx2"))) static void copy_plane_with_avx2(
    const Overlap *overlap, uint8_t *to, const uint8_t *from
) {
    copy_plane(overlap, to, from);
}
#endif

/* Copies the overlap along `axis` and the later axes. Its values begin at offset `at` of `bytes`, which may be only
 * a part of the tile. Values outside those `size` bytes are skipped. */
static void copy_lines(const Overlap *overlap, int axis, uint8_t *to, const uint8_t *bytes, int64_t at, int64_t size) {
    const int last = overlap->axes - 1;
    const int64_t count = overlap->counts[axis], length = overlap->counts[last];
    if (axis == last) {
        const int64_t low = larger(at, 0), high = smaller(at + length, size);
        if (low < high) memcpy(to + (low - at), bytes + low, high - low);
        return;
    }
    const int64_t step = overlap->tile_steps[axis], target_step = overlap->target_steps[axis];
    if (axis == last - 1 && at >= 0 && at + (count - 1) * step + length <= size) {
#ifdef X86_64
        if (__builtin_cpu_supports("avx2")) copy_plane_with_avx2(overlap, to, bytes + at);
        else
#endif
            copy_plane(overlap, to, bytes + at);
        return;
    }
    for (int64_t i = at < 0 ? -at / step : 0; i < count && at + i * step < size; i++) {
        copy_lines(overlap, axis + 1, to + i * target_step, bytes, at + i * step, size);
    }
}

bool has_a_box(const Placement *placement, int64_t chunk) {
    const int64_t pair = first_range_from(placement, chunk);
    return pair < placement->ranges && placement->starts[pair] == chunk;
}

bool scatter_to_boxes(const Placement *placement, const uint8_t *bytes, int64_t first_byte, int64_t size) {
    const int64_t chunk = first_byte / placement->tile_bytes, skipped = first_byte % placement->tile_bytes;
    int64_t pair = first_range_from(placement, chunk);
    for (; pair < placement->ranges && placement->starts[pair] == chunk; pair++) {
        Overlap overlap;
        if (!find_overlap(placement, placement->places[pair], chunk, &overlap)) return false;
        join_lines(&overlap);
        copy_lines(&overlap, 0, overlap.target, bytes, overlap.first_in_tile - skipped, size);
    }
    return true;
}
