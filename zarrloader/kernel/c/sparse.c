/* Dense rows to sparse ones. */
#include <string.h>

#include "kernel.h"

enum { LINE = 64, PREFETCHED_VALUES = 1024 };

/* Without `sparse.values`, it only counts each row's values, at the next row's offset. Otherwise it puts each value at
   its row's offset, and moves that on. Places ascend, so following the line that they are in spares a division. */
static inline __attribute__((always_inline)) void visit(MarkedValues dense, int64_t size, SparseTarget sparse) {
    const int64_t line_length = dense.by_column ? sparse.rows : dense.count / sparse.rows;
    int64_t line = 0, line_start = 0;
    for (int64_t first = 0; first < dense.count; first += 64) {
        uint64_t word = 0;
        if (dense.count - first >= 64) {
            memcpy(&word, dense.marks + first / 8, sizeof word);
        } else {
            memcpy(&word, dense.marks + first / 8, (dense.count - first + 7) / 8);
            word &= ((uint64_t)1 << (dense.count - first)) - 1;
        }
        for (int64_t byte = 0; sparse.values && byte < 64 * size; byte += LINE) {
            __builtin_prefetch(dense.values + smaller(first + PREFETCHED_VALUES, dense.count) * size + byte);
        }
        if (first - line_start >= line_length) line_start += line_length, line++;
        for (; word; word &= word - 1) {
            const int64_t place = first + __builtin_ctzll(word);
            while (place - line_start >= line_length) line_start += line_length, line++;
            const int64_t row = dense.by_column ? place - line_start : line;
            if (!sparse.values) {
                sparse.offsets[row + 1]++;
                continue;
            }
            const int64_t at = sparse.offsets[row]++;
            sparse.columns[at] = dense.by_column ? line : place - line_start;
            memcpy(sparse.values + at * size, dense.values + place * size, size);
        }
    }
}

bool sparsify(const MarkedValues *dense, const SparseTarget *sparse) {
    int64_t *offsets = sparse->offsets;
    memset(offsets, 0, (sparse->rows + 1) * sizeof *offsets);
    visit(*dense, 0, (SparseTarget){.offsets = offsets, .rows = sparse->rows});
    for (int64_t row = 0; row < sparse->rows; row++) offsets[row + 1] += offsets[row];
    if (offsets[sparse->rows] != sparse->value_count) return false;
    if (!sparse->value_count) return true;

    /* A size that the compiler knows makes each copy one instruction. */
    switch (dense->value_bytes) {
        case 4: visit(*dense, 4, *sparse); break;
        case 8: visit(*dense, 8, *sparse); break;
        default: visit(*dense, dense->value_bytes, *sparse);
    }
    /* Each offset has moved on to the next one's place. */
    memmove(offsets + 1, offsets, sparse->rows * sizeof *offsets);
    offsets[0] = 0;
    return true;
}
