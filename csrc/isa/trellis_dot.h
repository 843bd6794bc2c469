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
    Group last[kBlockSteps];  // of a block that is not whole, with zeros for the rest
    const auto add_block = [&](auto four, size_t at, size_t next,
                               int column) __attribute__((always_inline)) {
        for (int line = 0; line < kStreams * Bits; line += 64)
            fetch_ahead(rows, column / 8 * Bits + line, int(row_bytes));
        const Group* groups = x.groups + column / kGroup;
        if (__builtin_expect(column + kBlock > columns, 0)) {
            memset(last, 0, sizeof last);
            memcpy(last, groups, (columns - column) / kGroup * sizeof *last);
            groups = last;
        }
        // Two rows at a time leave enough registers for their runs.
        each_of<2 * kRowParts>([&](auto turn) __attribute__((always_inline)) {
            constexpr int kFirst = turn % 2 * 2, kPart = turn / 2 * sizeof(RowBytes);
            asm(""
                : "+r"(groups));  // or the compiler spills the values, to save loading them again
            Decoder<Bits, RowBytes> decoders[2];
            each_of<kBlockSteps>([&](auto step) __attribute__((always_inline)) {
                const RowBytes values = load_row_bytes(groups[step].values + kPart);
                each_of<2>([&](auto i) __attribute__((always_inline)) {
                    const RowBytes codes = decoders[i].template codes<step>([&](int k) {
                        return load_row_bytes(four[kFirst + i] + run_at<Bits>(at, next, k) + kPart);
                    });
                    wide[kFirst + i] =
                        add_dots(wide[kFirst + i], codes, values, groups[step].scale);
                });
            });
        });
    };
    each_block<Bits, 4>(rows, row_bytes, 0, columns, add_block);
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
