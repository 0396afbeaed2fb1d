/* Decodes Blosc's shuffled LZ4 chunks 16 KB at a time, and copies the values straight to their destinations.
 *
 * A Blosc chunk has blocks, and a block has a plane for each byte of its values. Blosc's own decoder copies every
 * plane and then writes the whole chunk, which we would have to copy once more. Here, a plane that was stored raw is
 * used where it lies, a plane of zeros costs almost nothing, and the values are put together in the processor's
 * fastest cache. */
#include <string.h>

#include "kernel.h"

enum {
    VERSION = 2,
    BY_BYTE = 0x01,
    BY_BIT = 0x04,
    UNSPLIT = 0x10,
    LZ4 = 0x20,
    FEWEST_SPLIT_VALUES = 128,

    WIDEST = 8,
    TILE_BYTES = 16 << 10,
    /* A short copy always moves this many bytes, which avoids a branch that the processor could not predict. */
    STEP = 32,
};

typedef struct {
    uint8_t version, compressor_version, flags, value_bytes;
    uint32_t decoded_bytes, block_bytes, stored_bytes;
} Header;

static Header header_of(const uint8_t *chunk) {
    Header header;
    memcpy(&header, chunk, BLOSC_HEADER_BYTES);
    return header;
}

/* LZ4 */

/* Most processors shuffle bytes within 16-byte vectors far faster than across 32 bytes. */
typedef uint8_t HalfStep __attribute__((vector_size(STEP / 2), aligned(1), may_alias));

/* cycles[d][i] is i % d: the shuffle that fills one step by repeating its first d bytes. */
static uint8_t cycles[STEP + 1][STEP];

void prepare_lz4(void) {
    for (int distance = 1; distance <= STEP; distance++) {
        for (int i = 0; i < STEP; i++) cycles[distance][i] = i % distance;
    }
}

/* Reads the rest of a length that did not fit its field. Bytes are added up until one is not 255, or the input ends. */
INLINE int64_t further_length(const uint8_t **from, const uint8_t *end) {
    int64_t length = 0;
    for (uint8_t byte = 255; byte == 255 && *from < end; length += byte) byte = *(*from)++;
    return length;
}

INLINE HalfStep shuffled(HalfStep bytes, HalfStep places) {
#ifdef __clang__
    HalfStep out;
    for (int i = 0; i < STEP / 2; i++) out[i] = bytes[places[i] % (STEP / 2)];
    return out;
#else
    return __builtin_shuffle(bytes, places);
#endif
}

typedef struct {
    HalfStep first, second;
} Step;

INLINE void write_step(uint8_t *to, Step step) {
    ((HalfStep *)to)[0] = step.first;
    ((HalfStep *)to)[1] = step.second;
}

/* The next step's bytes, made by repeating the `distance` bytes before `to`. */
INLINE Step repeated(const uint8_t *to, int64_t distance) {
    const HalfStep *places = (const HalfStep *)cycles[smaller(distance, STEP)];
    const HalfStep *from = (const HalfStep *)(to - distance), low = from[0], high = from[1];
    const HalfStep are_high = (HalfStep)(places[1] >= STEP / 2);
    const HalfStep second = (shuffled(low, places[1]) & ~are_high) | (shuffled(high, places[1]) & are_high);
    return (Step){shuffled(low, places[0]), second};
}

/* Continues a repetition after its first `step`, up to `length` bytes. */
INLINE void repeat_further(uint8_t *to, Step step, int64_t distance, int64_t length) {
    if (distance == 1) {
        memset(to, *to, length);
    } else if (distance < STEP) {
        const int64_t whole_cycles = STEP - 1 - cycles[distance][STEP - 1];
        for (int64_t done = whole_cycles; done < length; done += whole_cycles) write_step(to + done, step);
    } else {
        for (int64_t done = STEP; done < length; done += STEP) copy_bytes(to + done, to + done - distance, STEP);
    }
}

/* Decodes LZ4, and returns false unless that gives exactly `size` bytes. It may write up to SLACK_BYTES beyond
 * those.
 *
 * The input is a series of sequences. Each has a token with two lengths, then literal bytes, and then the distance
 * back to earlier bytes that are repeated. The last sequence ends after its literals. */
INLINE bool inflate(const uint8_t *from, int64_t stored, uint8_t *out, int64_t size) {
    const uint8_t *const end = from + stored, *const out_end = out + size;
    const uint8_t *const near_end = end - smaller(stored, STEP);
    for (uint8_t *to = out; to <= out_end;) {
        uint64_t token, literals;
        if (__builtin_expect(from < near_end && *from < 0xF0, true)) {
            token = *from++;
            literals = token >> 4;
            memcpy(to, from, 16);
        } else {
            if (from == end) return false;
            token = *from++;
            literals = token >> 4;
            if (literals == 15) literals += further_length(&from, end);
            if (literals > (uint64_t)smaller(end - from, out_end - to)) return false;
            memcpy(to, from, literals);
            if (end - from - literals < 3) return from + literals == end && to + literals == out_end;
        }
        from += literals;
        to += literals;

        const uint64_t distance = from[0] | from[1] << 8, goes_on = ((token & 15) + 1) >> 4;
        int64_t length = 4 + (token & 15) + (from[2] & -goes_on);
        from += 2 + goes_on;
        if (distance - 1 >= (uint64_t)(to - out)) return false;
        const Step step = repeated(to, distance);
        write_step(to, step);
        if (__builtin_expect(length > STEP, false)) {
            if (from[-1] == 255) length += further_length(&from, end);
            if (length > out_end - to) return false;
            repeat_further(to, step, distance, length);
        }
        to += length;
    }
    return false;
}

/* Whether the input is what LZ4 makes of `size` zeros. The higher planes of small integers are like that. */
static bool gives_zeros(const uint8_t *from, int64_t stored, int64_t size) {
    static const uint8_t one_zero_repeated[] = {0x1F, 0, 1, 0}, five_zeros[] = {0x50, 0, 0, 0, 0, 0};
    if (stored < 11 || memcmp(from, one_zero_repeated, 4)) return false;
    const uint8_t *last = from + stored - 6;
    from += 4;
    const int64_t repeats = 19 + further_length(&from, last);
    return from == last && last[-1] != 255 && !memcmp(last, five_zeros, 6) && 1 + repeats + 5 == size;
}

/* Undoing shuffles. These loops are written so that compilers turn them into vector code for any processor. */

INLINE void swap_bits(uint8_t *low, uint8_t *high, int shift, uint8_t mask) {
    const uint8_t differing = ((*low >> shift) ^ *high) & mask;
    *high ^= differing;
    *low ^= differing << shift;
}

/* Eight rows of bits, which lie `row_bytes` apart, become 8 * `count` bytes. */
INLINE void bits_to_bytes(const uint8_t *restrict rows, int64_t row_bytes, int64_t count, uint8_t *restrict out) {
    for (int64_t i = 0; i < count; i++) {
        uint8_t square[8];
        for (int row = 0; row < 8; row++) square[row] = rows[row * row_bytes + i];
        for (int row = 0; row < 4; row++) swap_bits(square + row, square + row + 4, 4, 0x0F);
        for (int row = 0; row < 4; row++) swap_bits(square + row + (row & 2), square + row + (row & 2) + 2, 2, 0x33);
        for (int row = 0; row < 8; row += 2) swap_bits(square + row, square + row + 1, 1, 0x55);
        for (int row = 0; row < 8; row++) out[8 * i + row] = square[row];
    }
}

INLINE void join_planes(const uint8_t *const *planes, int value_bytes, int64_t count, uint8_t *restrict out) {
    for (int64_t i = 0; i < count; i++) {
        for (int byte = 0; byte < value_bytes; byte++) out[i * value_bytes + byte] = planes[byte][i];
    }
}

/* Blocks */

typedef struct {
    /* NULL for a plane of zeros. */
    const uint8_t *planes[WIDEST];
    int value_bytes;
    int64_t values;
} Block;

/* Finds the planes of the block that begins at byte `at`, and decodes the compressed ones into `room`. */
INLINE bool find_planes(Block *block, const uint8_t *chunk, int64_t at, bool is_split, uint8_t *room) {
    const int64_t end = header_of(chunk).stored_bytes;
    const int parts = is_split ? block->value_bytes : 1;
    const int64_t part_bytes = block->values * block->value_bytes / parts;
    for (int part = 0; part < parts; part++, room += part_bytes) {
        if (at > end - 4) return false;
        const int64_t stored = uint32_at(chunk + at);
        const uint8_t *bytes = chunk + at + 4;
        at += 4 + stored;
        if (at > end) return false;
        if (stored == part_bytes) block->planes[part] = bytes;
        else if (is_split && gives_zeros(bytes, stored, part_bytes)) block->planes[part] = NULL;
        else if (inflate(bytes, stored, room, part_bytes)) block->planes[part] = room;
        else return false;
    }
    for (int byte = parts; byte < block->value_bytes; byte++) {
        block->planes[byte] = block->planes[byte - 1] + block->values;
    }
    return true;
}

INLINE bool scatter_shuffled(const Placement *placement, const Block *block, bool by_bit, int64_t first_byte) {
    static const uint8_t zeros[TILE_BYTES];
    _Alignas(64) uint8_t tile[TILE_BYTES], from_bits[TILE_BYTES];
    const int size = block->value_bytes;
    const int64_t most = TILE_BYTES / size;
    for (int64_t done = 0; done < block->values; done += most) {
        const int64_t count = smaller(most, block->values - done);
        const uint8_t *planes[WIDEST];
        for (int byte = 0; byte < size; byte++) {
            const uint8_t *plane = block->planes[byte];
            if (plane && by_bit) bits_to_bytes(plane + done / 8, block->values / 8, count / 8, from_bits + byte * most);
            planes[byte] = !plane ? zeros : by_bit ? from_bits + byte * most : plane + done;
        }
        /* Each size is spelt out, so that the compiler can vectorise the loop for it. */
        if (size == 2) join_planes(planes, 2, count, tile);
        if (size == 4) join_planes(planes, 4, count, tile);
        if (size == 8) join_planes(planes, 8, count, tile);
        if (!scatter(placement, size == 1 ? planes[0] : tile, first_byte + done * size, count * size)) return false;
    }
    return true;
}

INLINE int scatter_blocks(const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room) {
    const Header header = header_of(chunk);
    int64_t start_at = BLOSC_HEADER_BYTES;
    for (int64_t done = 0; done < header.decoded_bytes; done += header.block_bytes, start_at += 4) {
        const int64_t size = smaller(header.block_bytes, header.decoded_bytes - done);
        Block block = {.value_bytes = header.value_bytes, .values = size / header.value_bytes};
        const bool could_be_split = size == header.block_bytes && block.values >= FEWEST_SPLIT_VALUES;
        const bool is_split = could_be_split && !(header.flags & UNSPLIT);
        if (start_at + 4 > header.stored_bytes) return UNDECODABLE;
        if (!find_planes(&block, chunk, uint32_at(chunk + start_at), is_split, room)) return UNDECODABLE;
        if (!scatter_shuffled(placement, &block, header.flags & BY_BIT, first_byte + done)) return OUT_OF_BOUNDS;
    }
    return DONE;
}

#ifdef X86_64
__attribute__((target("avx2"))) static int scatter_blocks_with_avx2(
    const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room
) {
    return scatter_blocks(placement, chunk, first_byte, room);
}

__attribute__((target("avx512vl,avx512vbmi,bmi2"))) static int scatter_blocks_with_avx512(
    const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room
) {
    return scatter_blocks(placement, chunk, first_byte, room);
}
#endif

bool has_sizes(const uint8_t *chunk, int64_t stored_bytes, int64_t decoded_bytes) {
    if (stored_bytes < BLOSC_HEADER_BYTES) return false;
    return header_of(chunk).stored_bytes == stored_bytes && header_of(chunk).decoded_bytes == decoded_bytes;
}

bool is_shuffled_lz4(const uint8_t *chunk) {
    const Header header = header_of(chunk);
    const int size = header.value_bytes;
    const int flags = header.flags & ~UNSPLIT;
    if (header.version != VERSION || (flags != (LZ4 | BY_BYTE) && flags != (LZ4 | BY_BIT))) return false;
    if (size != 1 && size != 2 && size != 4 && size != WIDEST) return false;
    /* Blosc has its own rules for leftover bytes, so chunks that have any are left to Blosc. */
    const int unit = flags & BY_BIT ? 8 * size : size;
    return header.block_bytes && header.block_bytes % unit == 0 && header.decoded_bytes % unit == 0;
}

int scatter_lz4(const Placement *placement, const uint8_t *chunk, int64_t first_byte, uint8_t *room) {
#ifdef X86_64
    if (HAS_AVX512) return scatter_blocks_with_avx512(placement, chunk, first_byte, room);
    if (__builtin_cpu_supports("avx2")) return scatter_blocks_with_avx2(placement, chunk, first_byte, room);
#endif
    return scatter_blocks(placement, chunk, first_byte, room);
}
