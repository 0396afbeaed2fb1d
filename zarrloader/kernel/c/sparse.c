/* Converts dense rows to compressed sparse rows. */
#include <string.h>

#include "kernel.h"

enum { LINE = 64, PREFETCHED_VALUES = 1024 };

/* Visits the marked values. If `sparse.values` is NULL, it only counts each row's values, in the next row's offset.
 * Otherwise it stores each value at its row's offset, and advances that offset. A line is a row or a column,
 * whichever the matrix is stored by. Keeping track of the current line saves a division for each value. */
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
    /* Each offset has advanced to where the next row begins, so they are all moved up by one. */
    memmove(offsets + 1, offsets, sparse->rows * sizeof *offsets);
    offsets[0] = 0;
    return true;
}
