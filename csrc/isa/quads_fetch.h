// All the prefetching of quads.h.
#pragma once

#include "isa/prefetch.h"
#include "isa/unroll.h"
#include "kernels.h"

namespace hotcold {
namespace {

// Calls step(at, Size<64>) along rows of `bytes`, and step(at, Size<32>) if that much is left.
// fetch(at) comes before each.
template <class Fetch, class Step>
__attribute__((always_inline)) inline void walk(int bytes, const Fetch& fetch, const Step& step) {
    int at = 0;
    for (; at + 64 <= bytes; at += 64) fetch(at), step(at, Size<64>{});
    if (at < bytes) fetch(at), step(at, Size<32>{});
}

// Walks `bytes` of a pass's rows from `offset`, which those of `next` will follow.
template <bool Scaled, class Step>
inline void walk_pass(const Pass& pass, const Pass& next, size_t offset, int bytes,
                      const Step& step) {
    const uint8_t* rows[8];
    for (int r = 0; r < 4; ++r)
        rows[r] = pass.rows[r] + offset, rows[r + 4] = next.rows[r] + offset;
    const uint8_t* scales = Scaled ? pass.scales + 4 * offset + 2 * kAhead : nullptr;
    const auto fetch = [&](int at) __attribute__((always_inline)) {
        fetch_ahead(rows, at, bytes, kSweepAhead);
        if (at % 128 == 0) {
            const int ahead = at + (bytes < kSweepAhead ? bytes : kSweepAhead);
            fetch_thin(ahead < bytes ? pass : next,
                       offset + (ahead < bytes ? ahead : ahead - bytes));
        }
        for (int line = 0; Scaled && line < 4; ++line)
            __builtin_prefetch(scales + 4 * at + 64 * line);
    };
    walk(bytes, fetch, step);
}

// Walks the rows of a DotKernel.
template <class Step>
inline void walk_rows(const uint8_t* const* rows, int bytes, const Step& step) {
    const auto fetch = [&](int at) __attribute__((always_inline)) { fetch_ahead(rows, at, bytes); };
    walk(bytes, fetch, step);
}

}  // namespace
}  // namespace hotcold
