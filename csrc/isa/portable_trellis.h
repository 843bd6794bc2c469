// Any processor: the products with trellis rows, which decode one row at a time.
#pragma once

#include "isa/portable.h"

namespace hotcold {
namespace {

void trellis_axpy(const TrellisPass* passes, int count, int first, int end, int tokens, void* room,
                  int32_t* sums, size_t sums_stride) {
    uint16_t* narrow = static_cast<uint16_t*>(room);
    uint8_t codes[kTile];
    const int columns = end - first;
    memset(narrow, 0, size_t(tokens) * columns * sizeof *narrow);
    for (const TrellisPass* pass = passes; pass < passes + count; ++pass) {
        for (int r = 0; r < 4; ++r) {
            trellis_decode(pass->bits, pass->rows[r], pass->row_bytes, first, end, codes);
            for (int t = 0; t < tokens; ++t)
                for (int c = 0; c < columns; c += 64)
                    add_codes(codes + c, pass->values[t][r], narrow + t * columns + c);
        }
        for (int t = 0; pass->widens && t < tokens; ++t) {
            widen(narrow + t * columns, pass->starts[t], pass->scales[t], nullptr, 0, 0, columns,
                  sums + t * sums_stride + first);
        }
    }
}

void trellis_dot(int bits, const uint8_t* const* rows, size_t row_bytes, int columns,
                 const Operand* x, int tokens, float* out) {
    for (int r = 0; r < 4; ++r) {
        int32_t totals[kSharing] = {};
        for (int first = 0; first < columns; first += kBlock) {
            uint8_t codes[kBlock];
            const int size = columns - first < kBlock ? columns - first : kBlock;
            trellis_decode(bits, rows[r], row_bytes, first, first + size, codes);
            for (int t = 0; t < tokens; ++t)
                for (int c = 0; c < size; c += kGroup) {
                    const Group& group = x[t].groups[(first + c) / kGroup];
                    int sum = group.start * (trellis_code(bits).centre / 8);
                    for (int j = 0; j < kGroup; ++j)
                        sum += int16_t(group.values[j]) * int16_t(codes[c + j]);
                    totals[t] += sum * group.scale;
                }
        }
        for (int t = 0; t < tokens; ++t) out[4 * t + r] = float(totals[t]);
    }
}

}  // namespace
}  // namespace hotcold
