// Loops over tiles whose size the compiler knows, so that a tile's sums stay in registers.
#pragma once

#include <utility>

namespace hotcold {
namespace {

template <int N>
struct Size {
    constexpr operator int() const { return N; }
};

// Calls body(first, Size<n>) for whole tiles of `Most`, then once for the rest.
template <int Most, class Body>
inline void in_tiles(int count, const Body& body, int first = 0) {
    for (; first + Most <= count; first += Most) body(first, Size<Most>{});
    if constexpr (Most > 1) {
        if (first < count) in_tiles<Most - 1>(count, body, first);
    }
}

template <int... Index, class Body>
__attribute__((always_inline)) inline void each_in(std::integer_sequence<int, Index...>,
                                                   const Body& body) {
    (body(Size<Index>{}), ...);
}

// Calls body(Size<0>) to body(Size<Count - 1>). By recursion, each level would be compiled with all
// the later ones inlined.
template <int Count, class Body>
__attribute__((always_inline)) inline void each_of(const Body& body) {
    each_in(std::make_integer_sequence<int, Count>{}, body);
}

}  // namespace
}  // namespace hotcold
