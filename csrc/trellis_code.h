// The constants of trellis rows, as in rows/trellis.py. docs/format.md describes the layout.
//
// A row is runs of 32 bytes. Byte j of every run belongs to stream j, which holds columns j, j + 32
// and so on. A column's code is the sum of two table entries, each chosen by 4 bits of its stream.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels.h"

namespace hotcold {
namespace {

constexpr int kStreams = 32;
constexpr int kBlockSteps = kBlock / kStreams;  // a block takes this many codes from each stream

struct TrellisCode {
    int centre;  // a code stands for the level code - centre + 0.5
    float step;  // between levels, in units of a Gaussian row's RMS
    // For the first window and the second. At 2 bits, odd steps have a pair of their own.
    uint8_t tables[4][16];
};

constexpr TrellisCode kTrellisCodes[] = {
    {32,
     3.3f / 32,
     {{8, 16, 18, 0, 16, 10, 24, 12, 1, 20, 10, 26, 17, 5, 14, 8},
      {21, 33, 11, 15, 15, 24, 20, 7, 18, 13, 5, 22, 16, 24, 30, 26},
      {17, 18, 15, 10, 0, 27, 6, 20, 21, 25, 9, 17, 11, 2, 8, 13},
      {31, 15, 29, 22, 14, 21, 23, 11, 12, 19, 20, 14, 4, 17, 26, 6}}},
    {32,
     3.4f / 32,
     {{15, 18, 20, 24, 0, 30, 11, 6, 6, 12, 22, 17, 26, 15, 31, 21},
      {9, 24, 3, 11, 18, 16, 23, 10, 13, 14, 29, 19, 19, 1, 14, 6}}},
    {32,
     3.5f / 32,
     {{12, 24, 18, 20, 0, 29, 22, 4, 9, 11, 18, 16, 26, 7, 33, 14},
      {5, 23, 1, 10, 14, 19, 15, 19, 12, 25, 29, 21, 13, 8, 8, 17}}},
    {64,
     3.8f / 64,
     {{20, 42, 21, 23, 25, 19, 12, 34, 14, 24, 31, 17, 27, 37, 6, 0},
      {3, 15, 19, 23, 27, 31, 35, 39, 43, 47, 51, 55, 59, 63, 67, 83}}},
};

constexpr const TrellisCode& trellis_code(int bits) { return kTrellisCodes[bits - 2]; }

// The encoder's values count in so many parts of a level: about an eleventh of their usual error.
constexpr int parts_of_level(int bits) { return bits < 4 ? 1 << bits : 16; }

// Where the windows of a block's step start, in bits from the block's place in the stream.
constexpr int first_window(int bits, int step) {
    return bits == 2 ? step / 2 * 4 : bits == 5 ? step : bits * step;
}
constexpr int second_window(int bits, int step) {
    return bits == 5 ? 8 + 4 * step : first_window(bits, step) + (bits == 3 ? 3 : 4);
}

// The run in which a window goes on. At 5 bits the blocks' first runs form a stream of their own.
constexpr int run_after(int bits, int run) { return bits == 5 ? run + 5 : run + 1; }

// Of the first window's table; the second's follows it.
constexpr int table_of(int bits, int step) { return bits == 2 ? step % 2 * 2 : 0; }

}  // namespace
}  // namespace hotcold
