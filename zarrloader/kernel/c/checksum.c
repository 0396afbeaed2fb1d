/* Computes CRC-32C checksums by the fastest means that the processor has.
 *
 * A checksum is a polynomial over GF(2), held with x^0 in the top bit. */
#include <string.h>

#include "kernel.h"

#define POLYNOMIAL 0x82F63B78u
#define ONE 0x80000000u

typedef uint32_t (*Advance)(uint32_t state, const uint8_t *bytes, size_t size);

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static uint32_t times_x(uint32_t value) { return (value >> 1) ^ (POLYNOMIAL & -(value & 1)); }

/* For any processor: eight bytes in each step, with a table for each of the eight. */

static uint32_t tables[8][256];

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int table = 0; table < 8; table++) {
            for (int bit = 0; bit < 8; bit++) value = times_x(value);
            tables[table][byte] = value;
        }
    }
}

static uint32_t advance_by_tables(uint32_t state, const uint8_t *bytes, size_t size) {
    for (; size >= 8; bytes += 8, size -= 8) {
        uint64_t word = word_at(bytes) ^ state;
        state = 0;
        for (int byte = 0; byte < 8; byte++) state ^= tables[7 - byte][(word >> 8 * byte) & 0xFF];
    }
    for (; size; bytes++, size--) state = (state >> 8) ^ tables[0][(state ^ *bytes) & 0xFF];
    return state;
}

static Advance advance = advance_by_tables;

/* For processors that have an instruction for CRC-32C. */

#if defined(X86_64)
#include <immintrin.h>
#define NEEDS_INSTRUCTION __attribute__((target("sse4.2,crc32")))
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#define ADVANCE_WORD _mm_crc32_u64
#elif defined(__ARM_FEATURE_CRC32) && !defined(PORTABLE)
#include <arm_acle.h>
#define NEEDS_INSTRUCTION
#define HAS_INSTRUCTION true
#define ADVANCE_WORD __crc32cd
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__) && !defined(PORTABLE)
#include <arm_acle.h>
#include <sys/auxv.h>
#define NEEDS_INSTRUCTION __attribute__((target("+crc")))
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define ADVANCE_WORD __crc32cd
#endif

#ifdef ADVANCE_WORD

/* The instruction takes three cycles, but a new one can start in every cycle. So three stretches of the input are
 * checksummed side by side, and the results are then joined. A stretch is a whole number of units. */
enum { UNIT = 128, MOST_UNITS = 32 };
static uint32_t past_units[MOST_UNITS + 1];

static uint32_t power_of_x(int exponent) {
    uint32_t value = ONE;
    while (exponent--) value = times_x(value);
    return value;
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b)) product ^= b & -(a >> 31);
    return product;
}

NEEDS_INSTRUCTION static uint32_t advance_by_instruction(uint32_t state, const uint8_t *bytes, size_t size) {
    /* Joining stretches of a single unit would take longer than it saves. */
    for (size_t units; (units = smaller(size / (3 * UNIT), MOST_UNITS)) > 1;) {
        const size_t stretch = units * UNIT;
        uint64_t first = state, second = 0, third = 0;
        for (const uint8_t *at = bytes; at < bytes + stretch; at += 8) {
            first = ADVANCE_WORD(first, word_at(at));
            second = ADVANCE_WORD(second, word_at(at + stretch));
            third = ADVANCE_WORD(third, word_at(at + 2 * stretch));
        }
        uint32_t first_two = multiply(past_units[units], first) ^ second;
        state = multiply(past_units[units], first_two) ^ third;
        bytes += 3 * stretch;
        size -= 3 * stretch;
    }
    for (; size >= 8; bytes += 8, size -= 8) state = ADVANCE_WORD(state, word_at(bytes));
    return advance_by_tables(state, bytes, size);
}

#endif

/* For x86-64 with wide carry-less multiplication: the bytes are folded into a few that have the same checksum. */

#ifdef X86_64

enum { VECTOR = 64, VECTORS = 4, FOLD = VECTOR * VECTORS };
/* Multiplying by these moves the first and the second half of 16 bytes forward by FOLD bytes. */
static uint64_t fold_factors[2];

__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t advance_by_folding(
    uint32_t state, const uint8_t *bytes, size_t size
) {
    if (size < 2 * FOLD) return advance_by_instruction(state, bytes, size);
    const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(fold_factors[1], fold_factors[0]));
    __m512i folded[VECTORS];
    for (int i = 0; i < VECTORS; i++) folded[i] = _mm512_loadu_si512(bytes + i * VECTOR);
    folded[0] = _mm512_xor_si512(folded[0], _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, state));

    for (bytes += FOLD, size -= FOLD; size >= FOLD; bytes += FOLD, size -= FOLD) {
        for (int i = 0; i < VECTORS; i++) {
            __m512i first = _mm512_clmulepi64_epi128(folded[i], factors, 0x00);
            __m512i second = _mm512_clmulepi64_epi128(folded[i], factors, 0x11);
            __m512i next = _mm512_loadu_si512(bytes + i * VECTOR);
            folded[i] = _mm512_xor_si512(_mm512_xor_si512(first, second), next);
        }
    }
    uint8_t rest[FOLD];
    for (int i = 0; i < VECTORS; i++) _mm512_storeu_si512(rest + i * VECTOR, folded[i]);
    return advance_by_instruction(advance_by_instruction(0, rest, FOLD), bytes, size);
}

#endif

void prepare_checksums(void) {
    fill_tables();
#ifdef ADVANCE_WORD
    past_units[1] = power_of_x(8 * UNIT);
    for (int units = 2; units <= MOST_UNITS; units++) past_units[units] = multiply(past_units[units - 1], past_units[1]);
    if (HAS_INSTRUCTION) advance = advance_by_instruction;
#endif
#ifdef X86_64
    /* The product of 64 bits and 32 bits ends up 33 places too high in its 16 bytes, which the exponents make up
     * for. */
    fold_factors[0] = power_of_x(8 * FOLD + 64 - 33);
    fold_factors[1] = power_of_x(8 * FOLD - 33);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) advance = advance_by_folding;
#endif
}

uint32_t extend_checksum(uint32_t checksum, const uint8_t *bytes, size_t size) {
    return ~advance(~checksum, bytes, size);
}
