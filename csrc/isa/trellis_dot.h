// Four trellis rows times one token.
//
// The instruction set's own header comes first. Its `add_dots` adds codes times signed values times
// a scale to the lanes of a `Wide`, whose sum is a row's.
#pragma once

#include "isa/prefetch.h"
#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

template <int Bits>
void dot_four(const uint8_t* const* rows, size_t row_bytes, int columns, const Operand& x,
              float* out) {
    Wide wide[4] = {};
    each_block<Bits>(0, columns, row_bytes, [&](auto block, int column) {
        for (int line = 0; line < kStreams * Bits; line += 64)
            fetch_ahead(rows, int(block.start) + line, int(row_bytes));
        const Group* groups = x.groups + column / kGroup;
        // Two rows at a time leave enough registers for their runs.
        each_of<2 * kRowParts>([&](auto turn) __attribute__((always_inline)) {
            constexpr int kFirst = turn % 2 * 2, kPart = turn / 2 * sizeof(RowBytes);
            Decoder<Bits, RowBytes> decoders[2];
            block.each_step([&](auto step) __attribute__((always_inline)) {
                const RowBytes values = load_row_bytes(groups[step].values + kPart);
                each_of<2>([&](auto i) __attribute__((always_inline)) {
                    const RowBytes codes = decoders[i].template codes<step>([&](int k) {
                        return load_row_bytes(rows[kFirst + i] + block.run(k) + kPart);
                    });
                    wide[kFirst + i] =
                        add_dots(wide[kFirst + i], codes, values, groups[step].scale);
                });
            });
        });
    });
    // Sums of codes may wrap; the centred ones cannot.
    for (int r = 0; r < 4; ++r) {
        uint32_t sum = -uint32_t(trellis_code(Bits).centre) * uint32_t(x.total);
        for (size_t lane = 0; lane < sizeof(Wide) / sizeof sum; ++lane) sum += wide[r][lane];
        out[r] = float(int32_t(sum));
    }
}

void trellis_dot(int bits, const uint8_t* const* rows, size_t row_bytes, int columns,
                 const Operand& x, float* out) {
    with_trellis(bits, [&](auto width) { dot_four<width>(rows, row_bytes, columns, x, out); });
}

}  // namespace
}  // namespace hotcold
