// Any processor: what mxfp4.h needs. Four vectors hold 64 columns, in an order of the instruction
// set's own. The first two have the first 32.
#pragma once

#include <cstring>

#include "kernels.h"

namespace hotcold {
namespace {

// 16 columns of two rows.
struct Codes {
    int8_t first[16], second[16];
};

// A group's sums for 16 columns.
struct Shorts {
    int16_t lanes[16];
};

// From 32 bytes of each row.
inline void decode_pairs(const uint8_t* first, const uint8_t* second, Codes out[4]) {
    static constexpr int8_t kCodes[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    for (int v = 0; v < 4; ++v)
        for (int i = 0; i < 16; ++i) {
            out[v].first[i] = kCodes[first[v % 2 * 16 + i] >> (v / 2 * 4) & 15];
            out[v].second[i] = kCodes[second[v % 2 * 16 + i] >> (v / 2 * 4) & 15];
        }
}

// Where the sums begin, given the group's `start`. Signed codes need no offset.
inline Shorts start_shorts(int) { return {}; }

// `twin` has the two rows' multipliers in its first two bytes, and again in its last.
inline Shorts add_pairs(Shorts sums, const Codes& codes, int32_t twin) {
    int8_t values[4];
    memcpy(values, &twin, sizeof twin);
    for (int i = 0; i < 16; ++i)
        sums.lanes[i] =
            int16_t(sums.lanes[i] + values[0] * codes.first[i] + values[1] * codes.second[i]);
    return sums;
}

// Adds vector `v`, times the scale and moved down by each column's shift, to its columns' sums.
inline void add_shifted(const Shorts& narrow, int v, int scale, const uint8_t* shifts,
                        int32_t* sums) {
    for (int i = 0, c = 16 * v; i < 16; ++i, ++c)
        sums[c] += narrow.lanes[i] * scale >> (shifts[c] < 31 ? shifts[c] : 31);
}

}  // namespace
}  // namespace hotcold
