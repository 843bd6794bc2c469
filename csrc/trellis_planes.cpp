#include "trellis_planes.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "planes.h"
#include "trellis_code.h"

namespace hotcold {
namespace {

// Appends passes over the rows that any token reads in a run of groups, which have one width and
// one scale. Returns the new end. Loops go over `Most` tokens, of which the spare ones have zeros:
// on short rows, loops of unknown length take an eighth as long as the sums themselves.
template <int Most>
TrellisPass* list_passes(const Rows& rows, Range run, const Group* groups, size_t group_stride,
                         int tokens, TrellisPass* first) {
    constexpr int kNone = kSpan * kGroup;  // stands for a spare place's row
    const Plane plane = trellis_plane(rows, run.first);
    int8_t values[kNone + 1][Most] = {};
    for (int t = 0; t < std::min(tokens, Most); ++t)
        for (int g = 0; g < run.size; ++g)
            for (int r = 0; r < kGroup; ++r)
                values[g * kGroup + r][t] = groups[t * group_stride + run.first + g].values[r];
    int chosen[kNone + 1], count = 0;
    for (int r = 0; r < run.size * kGroup; ++r)
        chosen[count] = r, count += std::memcmp(values[r], values[kNone], Most) != 0;

    // Each token's multipliers since the sums were last widened, and their sizes. No order of
    // adding changes a sum, so the sums are widened only when another pass might overflow them.
    int16_t totals[Most] = {}, sizes[Most] = {};
    const auto widen_after = [&](TrellisPass& pass) {
        pass.widens = true;
        for (int t = 0; t < std::min(tokens, Most); ++t) {
            pass.starts[t] = int16_t(-plane.centre * totals[t]);
            pass.scales[t] = groups[t * group_stride + run.first].scale;
            totals[t] = sizes[t] = 0;
        }
    };
    // As with nibbles, each of a pass's four places walks through its own quarter of the rows.
    const int passes = ceil_div(count, 4), most = INT16_MAX / plane.centre;
    for (int p = 0; p < passes; ++p) {
        TrellisPass& pass = first[p];
        pass.row_bytes = plane.code_bytes, pass.bits = plane.trellis_bits, pass.widens = false;
        int16_t total[Most] = {}, size[Most] = {};
        for (int i = 0, at = p; i < 4; ++i, at += passes) {
            const int r = chosen[at < count ? at : p];
            const int8_t* own = values[at < count ? r : kNone];
            pass.rows[i] = plane.codes + r * plane.code_bytes;
            for (int t = 0; t < Most; ++t)
                pass.values[t][i] = own[t], total[t] += own[t], size[t] += std::abs(own[t]);
        }
        bool overflows = false;
        for (int t = 0; t < Most; ++t) overflows |= sizes[t] + size[t] > most;
        if (overflows) widen_after(first[p - 1]);  // one pass always fits
        for (int t = 0; t < Most; ++t) totals[t] += total[t], sizes[t] += size[t];
    }
    if (passes) widen_after(first[passes - 1]);
    return first + passes;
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
                   size_t group_stride, int tokens, int16_t* room, int32_t* sums,
                   size_t sums_stride) {
    TrellisPass passes[kMostSweptGroups * kGroup / 4], *end = passes;
    const auto list = tokens == 1 ? list_passes<1> : list_passes<kSweeping>;
    for (int g = std::max(run.first, rows.even_groups()), after; g < run.end(); g = after) {
        after = std::min(rows.span_end(g), run.end());
        end = list(rows, {g, after - g}, groups, group_stride, tokens, end);
    }
    const int padded = rows.padded;
    const int tile = round_up(ceil_div(padded, ceil_div(padded, kTile)), kBlock);
    for (int c = 0; end != passes && c < padded; c += tile)
        kernels.trellis.axpy(passes, int(end - passes), c, std::min(c + tile, padded), tokens, room,
                             sums, sums_stride);
}

}  // namespace hotcold
