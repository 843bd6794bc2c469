// One token's sum of rows of nibbles, in steps that each run on one thread.
//
// A token has a Group of multipliers for each 32 rows, and then one more for each 32 refined
// rows: the same multipliers, with zeros where the low bits go unread.
#pragma once

#include "operators.h"

namespace hotcold {

constexpr int kMostSweptGroups = 32;

// Group g's high 4 bits, and the low bits of a group of refined rows.
Plane high_plane(const Rows& rows, int g);
Plane low_plane(const Rows& rows, int g);

// The columns in Hadamard blocks, or for float rows in blocks of kBlock.
std::vector<Range> column_blocks(const Rows& rows);

// Adds the even rows of some groups, times their multipliers, to `sums` (padded). Rows and low bits
// whose multiplier is zero are not read.
void sweep(const Kernels& kernels, const Rows& rows, Range run, const Group* groups, int32_t* sums);

// From the sums of one block of columns to its outputs, which are set or added to. `out`, and the
// bias unless it is null, start at column 0.
void finish_block(const Kernels& kernels, const Rows& rows, Scaling scaling, Range block,
                  const int32_t* sums, const float* bias, bool add, float* out);

}  // namespace hotcold
