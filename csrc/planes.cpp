#include "planes.h"

#include <algorithm>

namespace hotcold {
namespace {

struct Chosen {
    int rows[kGroup];
    int count = 0;

    void add_if(bool wanted, int row) { rows[count] = row, count += wanted; }
};

// Appends passes over the chosen rows of a plane, with their thin bits if it has any.
Pass* append(const Plane& plane, const Group& group, size_t row_bytes, const Chosen& chosen,
             Pass* pass) {
    // Each of a pass's four places walks through its own quarter of the rows. Four long streams
    // suit the hardware's prefetcher far better than four neighbouring short rows.
    const int passes = ceil_div(chosen.count, 4);
    for (int p = 0; p < passes; ++p, ++pass) {
        for (int i = 0, at = p; i < 4; ++i, at += passes) {
            const int r = chosen.rows[at < chosen.count ? at : p];
            pass->rows[i] = plane.rows + r * row_bytes;
            pass->thin[i] = plane.thin + r * plane.thin_bytes;
            pass->values[i] = at < chosen.count ? group.values[r] : 0;
        }
        pass->start = group.start, pass->scale = 0, pass->scales = plane.scales;
        pass->thin_bits = uint8_t(plane.thin_bits);
        pass->shift = uint8_t(p == 0 ? plane.thin_bits : 0);
    }
    return pass;
}

// Appends passes over a plane of nibbles. Returns the new end.
Pass* list_nibbles(const Plane& plane, const Group& group, size_t row_bytes, Pass* first) {
    Chosen chosen;
    for (int r = 0; r < plane.count; ++r) chosen.add_if(group.values[r] != 0, r);
    Pass* end = append(plane, group, row_bytes, chosen, first);
    if (end != first) end[-1].scale = int16_t(group.scale * plane.weight);
    return end;
}

// The same for a group of 5- or 6-bit rows: first those whose low bits go unread, then the others.
Pass* list_thin(const Rows& rows, int g, const Group* groups, Pass* first) {
    const Plane high = high_plane(rows, g);
    Plane both = low_plane(rows, g);
    both.rows = high.rows;
    const Group &group = groups[g], &low = groups[both.group];
    Chosen coarse, fine;
    for (int r = 0; r < high.count; ++r) {
        coarse.add_if(group.values[r] != low.values[r], r);
        fine.add_if(low.values[r] != 0, r);
    }
    if (fine.count == 0) return list_nibbles(high, group, rows.row_bytes, first);
    Pass* end = append(high, group, rows.row_bytes, coarse, first);
    end = append(both, group, rows.row_bytes, fine, end);
    end[-1].scale = group.scale;
    return end;
}

}  // namespace

Plane high_plane(const Rows& rows, int g) {
    const int r = g * kGroup;
    Plane plane = {};
    plane.rows = rows.row(r), plane.count = std::min(kGroup, rows.count - r);
    plane.group = g, plane.weight = 1 << rows.low_bits(r), plane.centre = 8;
    if (rows.scale_rows()) plane.scales = rows.row(rows.count + rows.scale_rows() * g);
    return plane;
}

Plane low_plane(const Rows& rows, int g) {
    const int r = g * kGroup, bits = rows.low_bits(r);
    Plane plane = {};
    plane.count = std::min(kGroup, rows.count - r);
    plane.group = rows.groups() + g, plane.weight = 1, plane.centre = bits == 4 ? 8 : 8 << bits;
    if (bits == 4)
        plane.rows = rows.low_row(r);
    else
        plane.thin = rows.low_row(r), plane.thin_bits = bits, plane.thin_bytes = rows.low_bytes(r);
    return plane;
}

std::vector<Range> column_blocks(const Rows& rows) {
    std::vector<Range> blocks;
    blocks.reserve(rows.padded / kBlock + 2);
    for (int c = 0; c < rows.padded; c += blocks.back().size) {
        const int left = rows.padded - c;
        blocks.push_back({c, rows.nibbles() ? block_size(left) : std::min(left, kBlock)});
    }
    return blocks;
}

void sweep(const Kernels& kernels, const Rows& rows, Range run, const Group* groups,
           int32_t* sums) {
    Pass passes[kMostSweptGroups * 2 * kGroup / 4 + 1], *end = passes;
    for (int g = run.first; g < std::min(run.end(), rows.even_groups()); ++g) {
        const int bits = rows.low_bits(g * kGroup);
        if (bits == 1 || bits == 2)
            end = list_thin(rows, g, groups, end);
        else
            end = list_nibbles(high_plane(rows, g), groups[g], rows.row_bytes, end);
    }
    for (int g = run.first; g < run.end() && g * kGroup < rows.wide; ++g) {
        const Plane low = low_plane(rows, g);
        end = list_nibbles(low, groups[low.group], rows.row_bytes, end);
    }
    const int padded = rows.padded;
    const int tile = round_up(ceil_div(padded, ceil_div(padded, kTile)), kBlock);
    for (int c = 0; end != passes && c < padded; c += tile) {
        const bool more = c + tile < padded;  // then prefetch the start of the next tile
        *end = more ? passes[0] : end[-1];
        for (int i = 0; more && i < 4; ++i)
            end->rows[i] += tile / 2, end->thin[i] += tile / 8 * end->thin_bits;
        rows.integers(kernels).axpy(passes, int(end - passes), c / 2, std::min(tile, padded - c),
                                    rows.inverse_top(), sums + c);
    }
}

void finish_block(const Kernels& kernels, const Rows& rows, Scaling scaling, Range block,
                  const int32_t* sums, const float* bias, bool add, float* out) {
    alignas(64) float values[kBlock];
    rows.integers(kernels).to_floats(sums, block.size, values);
    if (rows.format == Format::rotated)
        kernels.hadamard(values, block.size, 0.5f * float(scaling.total));
    const float* columns = rows.format == Format::q4_0_t ? nullptr : rows.columns + block.first;
    kernels.rescale(values, std::min(block.size, rows.length - block.first), scaling.unit, columns,
                    rows.top, bias ? bias + block.first : nullptr, add, out + block.first);
}

}  // namespace hotcold
