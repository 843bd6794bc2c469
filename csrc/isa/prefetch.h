// Software prefetch: the hardware cannot guess the next selected row.
#pragma once

#include <cstdint>

#include "isa/thin.h"
#include "kernels.h"

namespace hotcold {
namespace {

constexpr int kAhead = 512;  // bytes

// Into the L2 cache, for bytes that are not needed soon.
inline void fetch_far(const uint8_t* p) { __builtin_prefetch(p, 0, 2); }

// For four rows of `bytes` that are read up to `at`, and the four that come next.
inline void fetch_ahead(const uint8_t* const* rows, int at, int bytes, int ahead = kAhead) {
    at += bytes < ahead ? bytes : ahead;
    if (at >= bytes) at -= bytes, rows += 4;
    for (int r = 0; r < 4; ++r) __builtin_prefetch(rows[r] + at);
}

// A pass's thin bits, if it has any, that go with byte `at` of its nibbles.
inline void fetch_thin(const Pass& pass, size_t at) {
    if (const int bits = pass.thin_bits)
        for (const uint8_t* row : pass.thin) __builtin_prefetch(row + at * bits / 4);
}

// Fetches `bytes` of each row of some planes, a few rows at a time, behind the arithmetic.
struct PlaneFetcher {
    const Plane *plane, *end;
    size_t row_bytes, offset;
    int bytes;
    int row = 0;

    __attribute__((always_inline)) void fetch(int rows) {
        for (; rows > 0 && plane < end; --rows) {
            if (plane->rows) {
                const uint8_t* first = plane->rows + row * row_bytes + offset;
                __builtin_prefetch(first), __builtin_prefetch(first + bytes - 1);
            }
            if (const int bits = plane->trellis_bits) {  // its block, and the next one's first run
                const uint8_t* first =
                    plane->codes + row * plane->code_bytes + offset / (kBlock / 2) * 32 * bits;
                for (int at = 0; at <= 32 * bits; at += 64) __builtin_prefetch(first + at);
                __builtin_prefetch(first + 32 * bits);
            }
            if (const int bits = plane->thin_bits)
                __builtin_prefetch(plane->thin + row * plane->thin_bytes + thin_byte(offset, bits));
            if (++row == plane->count) row = 0, ++plane;
        }
    }
};

}  // namespace
}  // namespace hotcold
