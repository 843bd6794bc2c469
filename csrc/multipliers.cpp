#include "multipliers.h"

#include <algorithm>
#include <cmath>

#include "trellis_code.h"

namespace hotcold {
namespace {

// A group's sum must fit an int16. Centred codes reach 8 in 4 bits, which allows any multipliers.
// Where they reach further, the multipliers' sizes may add up to only 32512 over that, less room
// for rounding. A usual group is within the limit for 16, and near that for 32.
constexpr double most_multipliers(int centre) { return 32512 / centre - 17; }

// The peak that keeps a group's multipliers within that limit. NaN stays.
float limited_peak(const float* x, float peak, int centre) {
    float sizes[kGroup / 2];
    for (int r = 0; r < 16; ++r) sizes[r] = std::abs(x[r]) + std::abs(x[r + 16]);
    for (int r = 0; r < 8; ++r) sizes[r] += sizes[r + 8];
    for (int r = 0; r < 4; ++r) sizes[r] += sizes[r + 4];
    const float sum = (sizes[0] + sizes[2]) + (sizes[1] + sizes[3]);
    return std::max(peak, sum * float(127 / most_multipliers(centre)));
}

// An 8-bit group is summed as two planes, of weight 16 and 1.
int weight_of(int low_bits) { return low_bits == 4 ? 17 : 1; }

}  // namespace

void find_peaks(const Kernels& kernels, const Widths& widths, const float* scales, int count,
                Range run, float* x, float* peaks) {
    const int first = run.first * kGroup, end = std::min(run.end() * kGroup, count);
    kernels.peaks(x + first, scales ? scales + first : nullptr, end - first, peaks + run.first);
    for (int g = run.first; g < run.end(); ++g) {
        const int trellis = widths.trellis_bits(g * kGroup), low = widths.low_bits(g * kGroup);
        if (trellis || low == 1 || low == 2)
            limit_peaks(trellis ? trellis_code(trellis).centre : 8 << low, {g, 1}, x, peaks);
    }
}

void limit_peaks(int centre, Range run, const float* x, float* peaks) {
    for (int g = run.first; g < run.end(); ++g)
        peaks[g] = limited_peak(x + g * kGroup, peaks[g], centre);
}

void share_peaks(const Widths& widths, int groups, float* peaks) {
    for (int first = widths.even_groups(), end; first < groups; first = end) {
        end = widths.span_end(first);
        float largest = 0;
        for (int g = first; g < end; ++g)
            if (peaks[g] > largest || std::isnan(peaks[g])) largest = peaks[g];
        std::fill(peaks + first, peaks + end, largest);
    }
}

float choose_unit(const Widths& widths, const float* peaks, int groups) {
    double sum = 0, largest = 0;
    int weights = 0;
    for (int g = 0; g < groups; ++g) {
        const int bits = widths.low_bits(g * kGroup), weight = weight_of(bits);
        sum += double(peaks[g]) * weight, weights += weight;
        // Without their thin bits, nibbles take their place value in the scale.
        largest = std::max(largest, double(peaks[g]) * std::max(weight, 1 << bits));
    }
    if (!(sum < 1e30)) return NAN;
    // A plane's sum is at most 32512, so scales that add up to 65536 fit an int32, and each must
    // fit an int16. Rounding up costs every plane one more.
    return float(std::max({sum / (65536 - weights), largest / 32000, 1e-30}) / 127);
}

int32_t round_groups(const Kernels& kernels, const Widths& widths, float unit, Range run,
                     const float* x, const float* peaks, Group* groups) {
    if (std::isnan(unit)) {
        std::fill_n(groups + run.first, run.size, Group{});
        return 0;
    }
    const float inverse = 1.0f / (127.0f * unit);
    for (int g = run.first; g < run.end(); ++g)
        groups[g].scale = peaks[g] > 0 ? int16_t(int(peaks[g] * inverse) + 1) : 0;
    kernels.round(x + run.first * kGroup, unit, run.size, groups + run.first);
    int32_t total = 0;
    for (int g = run.first; g < run.end(); ++g)
        total += groups[g].start / -8 * groups[g].scale * weight_of(widths.low_bits(g * kGroup));
    return total;
}

int32_t keep_low_bits(const Widths& widths, Range run, const Group* __restrict groups,
                      const int8_t* __restrict keep, Group* __restrict low) {
    int32_t change = 0;
    const int end = std::min(run.end(), widths.refined_groups());
    for (int g = run.first; g < end; ++g) {
        int16_t sum = 0;
#pragma GCC unroll 1
        for (int r = 0; r < kGroup; ++r) {
            const int8_t value = groups[g].values[r] & -keep[g * kGroup + r];
            low[g].values[r] = value, sum += value;
        }
        const int bits = widths.low_bits(g * kGroup);
        const int32_t dropped = (groups[g].start / -8 - sum) * groups[g].scale;
        // Low nibbles are summed about their middle, like the high ones, and thin bits from zero.
        // Those that go unread stand for their middle.
        low[g].scale = groups[g].scale, low[g].start = bits == 4 ? int16_t(-8 * sum) : 0;
        change += bits == 4 ? -dropped : dropped * ((1 << bits) - 1);
    }
    return change;
}

}  // namespace hotcold
