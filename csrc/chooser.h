// The one choice among the ways of running a product. They all give the same bits.
#pragma once

#include "operators.h"

namespace hotcold {

// The rows that a batch reads, each token counted by itself.
struct Reads {
    int tokens = 0;
    int64_t rows = 0;  // of any kind
    int64_t trellis_rows = 0;
    int64_t low_nibbles = 0;  // of 8-bit rows
    int64_t thin_rows = 0;
    int coarse_tokens = 0;  // those that may leave thin bits unread
    bool whole = false;     // in a dot product: whether every token reads every row
};

// Each returns a method that the kernels have for these rows: `asked`, or else the cheapest.
Method choose_for_sum(const Rows& rows, const Reads& reads, Method asked);
Method choose_for_dot(const Rows& rows, const Reads& reads, Method asked);

}  // namespace hotcold
