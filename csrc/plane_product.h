// A matrix of nibbles or trellis rows times many tokens, on one thread, a patch at a time.
#pragma once

#include "operators.h"

namespace hotcold {

// Some tokens' multipliers, laid out as in planes.h, and their sums.
struct Tokens {
    int count;
    const Group* groups;  // (count, group_stride)
    size_t group_stride;
    int32_t* sums;  // (count, sums_stride), from the first column that is multiplied on
    size_t sums_stride;
};

class PlaneProduct {
public:
    // A `joined` thin plane is unpacked into its nibbles and costs no products of its own, but only
    // suits tokens that read all low bits.
    PlaneProduct(const Kernels& kernels, const Rows& rows, bool joined);

    // Adds a run of groups to the sums of some columns, of which the first starts a block.
    void add(Range run, Range columns, const Tokens& tokens) const;

private:
    int first_plane(int g) const { return g + std::min(g, doubled_); }

    const Kernels& kernels_;
    const Rows& rows_;
    const int doubled_;  // the first groups, which have two planes each
    std::vector<Plane> planes_;
};

}  // namespace hotcold
