// Every group's scale is a whole number of one unit, so a token's sums are exact integers: no
// order of adding, thread count or batch can change them.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"

namespace hotcold {

Scaling quantize(const Kernels& kernels, float* x, const float* scales, int count, int wide,
                 float* peaks, Group* groups) {
    const int group_count = ceil_div(count, kGroup);
    const auto weight = [&](int g) { return g < wide ? 17 : 1; };
    kernels.peaks(x, scales, count, peaks);

    double sum = 0, largest = 0;
    for (int g = 0; g < group_count; ++g) {
        sum += double(peaks[g]) * weight(g);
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
        total += groups[g].start / -8 * groups[g].scale * weight(g);
    return {unit, total};
}

void thin(const Group* __restrict groups, const int8_t* __restrict keep, int count,
          Group* __restrict low, Scaling& scaling) {
    for (int g = 0; g < count; ++g, keep += kGroup) {
        int16_t sum = 0;
#pragma GCC unroll 1
        for (int r = 0; r < kGroup; ++r) {
            const int8_t value = groups[g].values[r] & -keep[r];
            low[g].values[r] = value, sum += value;
        }
        low[g].scale = groups[g].scale, low[g].start = int16_t(-8 * sum);
        scaling.total -= (groups[g].start / -8 - sum) * groups[g].scale;
    }
}

}  // namespace hotcold
