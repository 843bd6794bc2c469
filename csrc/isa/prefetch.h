// Software prefetch: the hardware cannot guess the next selected row.
#pragma once

#include <cstdint>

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

// Prefetches what lies ahead of a patch in so many equal steps, which hide behind the arithmetic.
class Fetcher {
public:
    Fetcher(const Patch& patch, int steps) : next_(patch.ahead), end_(next_ + patch.ahead_count) {
        int pairs = 0;
        for (const Runs* runs = next_; runs < end_; ++runs)
            pairs += runs->count * ((runs->bytes + 63 + kPair - 1) / kPair);
        each_ = (pairs + steps - 1) / steps;
    }

    __attribute__((always_inline)) void step() {
        for (int i = 0; i < each_; ++i, at_ += kPair) {
            if (at_ >= stop_ && !start_run()) return;
            for (int line = 0; line < kPair; line += 64)
                fetch_far(reinterpret_cast<const uint8_t*>(at_ + line));
        }
    }

private:
    static constexpr int kPair = 128;  // bytes in two cache lines

    bool start_run() {
        if (next_ == end_) return false;
        const auto first = reinterpret_cast<uintptr_t>(next_->first + run_ * next_->stride);
        at_ = first & -64, stop_ = first + next_->bytes;
        if (++run_ == next_->count) run_ = 0, ++next_;
        return true;
    }

    const Runs *next_, *const end_;
    int run_ = 0, each_;
    uintptr_t at_ = 0, stop_ = 0;
};

}  // namespace
}  // namespace hotcold
