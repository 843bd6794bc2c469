// Rounding one token's values to groups of int8, in steps that threads can share out.
//
// Every group's scale is a whole number of one unit, so a token's sums are exact integers: no
// order of adding, thread count or batch can change them. All arrays start at the first group.
#pragma once

#include "operators.h"

namespace hotcold {

// Multiplies the run's values by `scales`, which may be null, and sets each group's peak: the size
// that is to become 127. x has `count` values, and is padded with zeros to whole groups.
void find_peaks(const Kernels& kernels, const Widths& widths, const float* scales, int count,
                Range run, float* x, float* peaks);

// Raises the run's peaks as far as keeps within an int16 a group's products with codes that reach
// `centre`.
void limit_peaks(int centre, Range run, const float* x, float* peaks);

// Gives each span of trellis groups its largest peak. A sweep can then mix their rows, and the four
// long runs of memory that it reads are far faster than sixteen short ones.
void share_peaks(const Widths& widths, int groups, float* peaks);

// NaN if any value is not finite, which then passes on to every output.
float choose_unit(const Widths& widths, const float* peaks, int groups);

// Returns the run's part of the scaling's total.
int32_t round_groups(const Kernels& kernels, const Widths& widths, float unit, Range run,
                     const float* x, const float* peaks, Group* groups);

// The multipliers of the run's low bits: a copy, with zeros where `keep` is 0. Returns the change
// in the scaling's total.
int32_t keep_low_bits(const Widths& widths, Range run, const Group* groups, const int8_t* keep,
                      Group* low);

}  // namespace hotcold
