// Where a thin plane keeps the low bits that go with a row's nibbles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/unroll.h"

namespace hotcold {
namespace {

// The byte with the low bits of the two columns in the nibbles' byte `at`. The first column's are
// `thin_shift` up, and the second's follow.
constexpr size_t thin_byte(size_t at, int bits) { return at * bits / 128 * 32 + at % 32; }
constexpr int thin_shift(size_t at, int bits) { return int(at / 32 * 2 * bits % 8); }

// Calls body(Size<bits>), for 0, 1 or 2 bits.
template <class Body>
inline void with_bits(int bits, const Body& body) {
    if (bits == 0)
        body(Size<0>{});
    else if (bits == 1)
        body(Size<1>{});
    else
        body(Size<2>{});
}

}  // namespace
}  // namespace hotcold
