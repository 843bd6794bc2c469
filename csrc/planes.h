// One token's sum of rows of nibbles, in steps that each run on one thread.
//
// A token has a Group of multipliers for each 32 rows, and then one more for each 32 refined
// rows: the same multipliers, with zeros where the low bits go unread.
#pragma once

#include "operators.h"

namespace hotcold {

constexpr int kMostSweptGroups = 32;

// The columns in Hadamard blocks, or for float rows in blocks of kBlock.
std::vector<Range> column_blocks(const Rows& rows);

// Adds the even rows of some groups, times their multipliers, to `sums` (padded). Rows and low bits
// whose multiplier is zero are not read.
void sweep(const Kernels& kernels, const Rows& rows, Range run, const Group* groups, int32_t* sums);

// The planes of a run of groups, for `matmul`. A `joined` thin plane is unpacked into its nibbles
// and costs no products of its own, but only suits tokens that read all low bits.
std::vector<Plane> list_planes(const Rows& rows, Range run, bool joined);

// Adds some columns of the planes, of which the first starts a block, times the tokens' groups to
// sums (tokens, sums_stride), which start at that column.
void multiply_planes(const Kernels& kernels, const Rows& rows, const std::vector<Plane>& planes,
                     Range columns, const Group* groups, size_t group_stride, int tokens,
                     int32_t* sums, size_t sums_stride);

// From the sums of one block of columns to its outputs, which are set or added to. `out`, and the
// bias unless it is null, start at column 0.
void finish_block(const Kernels& kernels, const Rows& rows, Scaling scaling, Range block,
                  const int32_t* sums, const float* bias, bool add, float* out);

}  // namespace hotcold
