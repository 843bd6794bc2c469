// Every group's scale is a whole number of one unit, so a token's sums are exact integers: no
// order of adding, thread count or batch can change them.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"

namespace hotcold {
namespace {

// A group's sum must fit an int16. Centred codes reach 8 in 4 bits, which allows any multipliers,
// but 16 in 5 bits and 32 in 6, where their sizes may add up to only 32512 / 16 and 32512 / 32.
// These limits leave room for rounding. A usual group is within the first, and near the second.
constexpr double kMostMultipliers[] = {0, 2015, 999};  // by the number of thin bits

// The peak that keeps a group's multipliers within that limit. NaN stays.
float limited_peak(const float* x, float peak, int thin_bits) {
    float sizes[kGroup / 2];
    for (int r = 0; r < 16; ++r) sizes[r] = std::abs(x[r]) + std::abs(x[r + 16]);
    for (int r = 0; r < 8; ++r) sizes[r] += sizes[r + 8];
    for (int r = 0; r < 4; ++r) sizes[r] += sizes[r + 4];
    const float sum = (sizes[0] + sizes[2]) + (sizes[1] + sizes[3]);
    return std::max(peak, sum * float(127 / kMostMultipliers[thin_bits]));
}

}  // namespace

Scaling quantize(const Kernels& kernels, float* x, const float* scales, int count,
                 const Widths& widths, float* peaks, Group* groups) {
    const int group_count = ceil_div(count, kGroup), wide = ceil_div(widths.wide, kGroup);
    kernels.peaks(x, scales, count, peaks);
    for (int g = wide; g < widths.refined_groups(); ++g)
        peaks[g] = limited_peak(x + g * kGroup, peaks[g], widths.low_bits(g * kGroup));

    // An 8-bit group is summed as two planes, of weight 16 and 1.
    const auto weight = [&](int g) { return g < wide ? 17 : 1 << widths.low_bits(g * kGroup); };
    double sum = 0, largest = 0;
    for (int g = 0; g < group_count; ++g) {
        sum += double(peaks[g]) * (g < wide ? 17 : 1);
        largest = std::max(largest, double(peaks[g]) * weight(g));
    }
    if (!(sum < 1e30)) {  // infinite or NaN: pass that on to every output
        memset(groups, 0, group_count * sizeof *groups);
        return {NAN, 0};
    }
    // A plane's sum is at most 32512, so scales that add up to 65536 fit an int32, and each must
    // fit an int16. Rounding up costs every plane one more.
    const int budget = 65536 - group_count - 16 * wide;
    const auto unit = float(std::max({sum / budget, largest / 32000, 1e-30}) / 127);
    const float inverse = 1.0f / (127.0f * unit);
    for (int g = 0; g < group_count; ++g)
        groups[g].scale = peaks[g] > 0 ? int16_t(int(peaks[g] * inverse) + 1) : 0;
    kernels.round(x, unit, group_count, groups);

    int32_t total = 0;
    for (int g = 0; g < group_count; ++g)
        total += groups[g].start / -8 * groups[g].scale * (g < wide ? 17 : 1);
    return {unit, total};
}

void keep_low_bits(const Widths& widths, const Group* __restrict groups,
                   const int8_t* __restrict keep, Group* __restrict low, Scaling& scaling) {
    for (int g = 0; g < widths.refined_groups(); ++g, keep += kGroup) {
        int16_t sum = 0;
#pragma GCC unroll 1
        for (int r = 0; r < kGroup; ++r) {
            const int8_t value = groups[g].values[r] & -keep[r];
            low[g].values[r] = value, sum += value;
        }
        const int bits = widths.low_bits(g * kGroup);
        const int32_t dropped = (groups[g].start / -8 - sum) * groups[g].scale;
        // Low nibbles are summed about their middle, like the high ones, and thin bits from zero.
        // Those that go unread stand for their middle.
        low[g].scale = groups[g].scale, low[g].start = bits == 4 ? int16_t(-8 * sum) : 0;
        scaling.total += bits == 4 ? -dropped : dropped * ((1 << bits) - 1);
    }
}

}  // namespace hotcold
