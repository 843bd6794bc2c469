// Trellis rows, as the kernels of a weighted sum want them.
#pragma once

#include "operators.h"

namespace hotcold {

// Group g, for `matmul`.
Plane trellis_plane(const Rows& rows, int g);

// Adds the trellis rows in a run of at most kMostSweptGroups, times their multipliers, to `sums`
// (tokens, sums_stride). Up to kSweeping tokens share the decoding of every row that any of them
// reads. groups is (tokens, group_stride), and `room` is as the kernel wants it.
void sweep_trellis(const Kernels& kernels, const Rows& rows, Range run, const Group* groups,
                   size_t group_stride, int tokens, int16_t* room, int32_t* sums,
                   size_t sums_stride);

}  // namespace hotcold
