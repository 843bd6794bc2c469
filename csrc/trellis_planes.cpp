#include "trellis_planes.h"

#include <algorithm>

#include "planes.h"
#include "trellis_code.h"

namespace hotcold {
namespace {

// Appends passes over the rows of group g that any token reads. Returns the new end.
TrellisPass* list_passes(const Rows& rows, int g, const Group* groups, size_t group_stride,
                         int tokens, TrellisPass* pass) {
    const Plane plane = trellis_plane(rows, g);
    int8_t used[kGroup] = {};
    for (int t = 0; t < tokens; ++t)
        for (int r = 0; r < kGroup; ++r) used[r] |= groups[t * group_stride + g].values[r];
    int chosen[kGroup + 1], count = 0;
    for (int r = 0; r < plane.count; ++r) chosen[count] = r, count += used[r] != 0;
    // As with nibbles, each of a pass's four places walks through its own quarter of the rows.
    const int passes = ceil_div(count, 4);
    for (int p = 0; p < passes; ++p, ++pass) {
        for (int i = 0, at = p; i < 4; ++i, at += passes) {
            const int r = chosen[at < count ? at : p];
            pass->rows[i] = plane.codes + r * plane.code_bytes;
            for (int t = 0; t < tokens; ++t)
                pass->values[t][i] = at < count ? groups[t * group_stride + g].values[r] : 0;
        }
        pass->row_bytes = plane.code_bytes, pass->bits = plane.trellis_bits;
        pass->group = g, pass->ends_group = p + 1 == passes;
    }
    return pass;
}

}  // namespace

Plane trellis_plane(const Rows& rows, int g) {
    const int r = g * kGroup, bits = rows.trellis_bits(r);
    Plane plane = {};
    plane.codes = rows.trellis_row(r), plane.code_bytes = rows.plane_bytes(bits);
    plane.trellis_bits = bits, plane.centre = trellis_code(bits).centre;
    plane.count = std::min(kGroup, rows.count - r), plane.group = g, plane.weight = 1;
    return plane;
}

void sweep_trellis(const Kernels& kernels, const Rows& rows, Range run, const Group* groups,
                   size_t group_stride, int tokens, int32_t* sums) {
    TrellisPass passes[kMostSweptGroups * kGroup / 4], *end = passes;
    for (int g = std::max(run.first, rows.even_groups()); g < run.end(); ++g)
        end = list_passes(rows, g, groups, group_stride, tokens, end);
    const int padded = rows.padded, most = kTile / tokens / kBlock * kBlock;
    const int tile = round_up(ceil_div(padded, ceil_div(padded, most)), kBlock);
    for (int c = 0; end != passes && c < padded; c += tile)
        kernels.trellis.axpy(passes, int(end - passes), c, std::min(c + tile, padded), groups,
                             group_stride, tokens, sums, padded);
}

}  // namespace hotcold
