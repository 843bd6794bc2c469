// Software prefetch: the hardware cannot guess the next selected row.
#pragma once

#include <cstdint>

namespace hotcold {
namespace {

constexpr int kAhead = 512;  // bytes

// For four rows of `bytes` that are read up to `at`, and the four that come next.
inline void fetch_ahead(const uint8_t* const* rows, int at, int bytes, int ahead = kAhead) {
    at += bytes < ahead ? bytes : ahead;
    if (at >= bytes) at -= bytes, rows += 4;
    for (int r = 0; r < 4; ++r) __builtin_prefetch(rows[r] + at);
}

}  // namespace
}  // namespace hotcold
