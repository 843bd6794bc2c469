// Four trellis rows times one token, or a few.
//
// The instruction set's own header comes first. Its `add_dots` adds codes times signed values times
// a scale to the lanes of a `Wide`, whose sum is a row's.
#pragma once

#include "isa/prefetch.h"
#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

// Inlined in a loop over tokens, GCC would vectorize it with hundreds of shuffles.
__attribute__((noinline)) void finish_dots(const Wide* wide, int bits, const Operand& x,
                                           float* out) {
    // Sums of codes may wrap; the centred ones cannot.
    for (int r = 0; r < 4; ++r) {
        uint32_t sum = -uint32_t(trellis_code(bits).centre) * uint32_t(x.total);
        for (size_t lane = 0; lane < sizeof(Wide) / sizeof sum; ++lane) sum += wide[r][lane];
        out[r] = float(int32_t(sum));
    }
}

template <int Bits>
inline void fetch_block(const uint8_t* const* rows, size_t row_bytes, int column) {
    for (int line = 0; line < kStreams * Bits; line += 64)
        fetch_ahead(rows, column / 8 * Bits + line, int(row_bytes));
}

template <int Bits>
void dot_four(const uint8_t* const* rows, size_t row_bytes, int columns, const Operand& x,
              float* out) {
    Wide wide[4] = {};
    Group last[kBlockSteps];  // of a block that is not whole, with zeros for the rest
    const auto add_block = [&](auto four, size_t at, size_t next,
                               int column) __attribute__((always_inline)) {
        fetch_block<Bits>(rows, row_bytes, column);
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
    finish_dots(wide, Bits, x, out);
}

// Adds a block of four rows' codes, times one token's groups, to its sums.
inline void add_decoded(const uint8_t (*codes)[kBlock], const Group* groups, int steps,
                        Wide* sums) {
    Wide wide[4] = {sums[0], sums[1], sums[2], sums[3]};
#pragma GCC unroll 2
    for (int step = 0; step < steps; ++step)
        each_of<4 * kRowParts>([&](auto turn) __attribute__((always_inline)) {
            constexpr int kRow = turn % 4, kPart = turn / 4 * sizeof(RowBytes);
            wide[kRow] = add_dots(wide[kRow], load_row_bytes(codes[kRow] + step * kStreams + kPart),
                                  load_row_bytes(groups[step].values + kPart), groups[step].scale);
        });
    for (int r = 0; r < 4; ++r) sums[r] = wide[r];
}

// Each block is decoded once, into the L1 cache.
template <int Bits>
void dot_shared(const uint8_t* const* rows, size_t row_bytes, int columns, const Operand* x,
                int tokens, float* out) {
    Wide wide[kSharing][4];
    for (int t = 0; t < tokens; ++t) each_of<4>([&](auto r) { wide[t][r] = Wide{}; });
    for (int first = 0; first < columns; first += kBlock) {
        const int end = first + kBlock < columns ? first + kBlock : columns;
        alignas(64) uint8_t codes[4][kBlock];
        fetch_block<Bits>(rows, row_bytes, first);
        for (int r = 0; r < 4; ++r) decode_row<Bits>(rows[r], row_bytes, first, end, codes[r]);
        for (int t = 0; t < tokens; ++t)
            add_decoded(codes, x[t].groups + first / kGroup, (end - first) / kGroup, wide[t]);
    }
    for (int t = 0; t < tokens; ++t) finish_dots(wide[t], Bits, x[t], out + 4 * t);
}

void trellis_dot(int bits, const uint8_t* const* rows, size_t row_bytes, int columns,
                 const Operand* x, int tokens, float* out) {
    with_trellis(bits, [&](auto width) {
        if (tokens == 1) return dot_four<width>(rows, row_bytes, columns, *x, out);
        dot_shared<width>(rows, row_bytes, columns, x, tokens, out);
    });
}

}  // namespace
}  // namespace hotcold
