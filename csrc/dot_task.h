// What `dot` does alike for even rows and for trellis rows.
#pragma once

#include <algorithm>

#include "operators.h"

namespace hotcold {

constexpr int kMostTaskRows = 1024;
constexpr int kTaskBytes = 128 << 10;  // stay in the L2 cache while the tokens take turns

// The arguments of `dot`, and room for its rounded inputs.
struct DotTask {
    const Rows& rows;
    const float* bias;
    int tokens;
    const bool* selected;
    Group* groups;  // (tokens, padded / kGroup)
    Scaling* scalings;
    float* out;

    size_t place(int token, int row) const { return size_t(token) * rows.count + row; }
    Group* groups_of(int token) const { return groups + size_t(token) * (rows.padded / kGroup); }
    bool wanted(int token, int row) const {
        return !selected || reinterpret_cast<const uint8_t*>(selected)[place(token, row)];
    }

    // Zeroes a token's outputs in a run of rows, and lists those that it selects. `chosen` has room
    // for one more than the run.
    int choose(int token, Range run, int* chosen) const {
        int count = 0;
        for (int r = run.first; r < run.end(); ++r) chosen[count] = r, count += wanted(token, r);
        std::fill_n(out + place(token, run.first), run.size, 0.0f);
        return count;
    }

    // Adds planes of transposed rows, times some tokens, to sums (tokens, columns).
    void multiply(const Kernels& kernels, const Plane* planes, int count, int columns, Range own,
                  int32_t* sums) const {
        for (int first = 0; first < count; first += kPlanes)
            kernels.nibbles.matmul({planes + first, std::min(kPlanes, count - first), kBlock / 2, 0,
                                    columns, groups_of(own.first), size_t(rows.padded / kGroup),
                                    own.size, rows.inverse_top(), sums, size_t(columns)});
    }
};

// Multiplies `count` rows, up to 2 * kMostTaskRows, four in a pass. As in axpy, each of a pass's
// places walks through its own quarter of them. multiply(rows, out) calls a kernel, for up to
// kSharing tokens, and `sums` is (tokens, count).
template <class RowAt, class Multiply>
void dot_in_quarters(int count, int tokens, const RowAt& row_at, const Multiply& multiply,
                     float* sums) {
    const int passes = ceil_div(count, 4);
    const uint8_t* rows[2 * kMostTaskRows + 4];
    for (int p = 0; p <= passes; ++p)
        for (int i = 0; i < 4; ++i)
            rows[4 * p + i] = row_at(std::min(i * passes + std::min(p, passes - 1), count - 1));
    for (int p = 0; p < passes; ++p) {
        float four[kSharing * 4];
        multiply(rows + 4 * p, four);
        for (int t = 0; t < tokens; ++t)
            for (int i = 0, at = p; i < 4 && at < count; ++i, at += passes)
                sums[t * count + at] = four[4 * t + i];
    }
}

// Calls multiply(rows, tokens, thread, sums) for panels of up to kBlock rows and some tokens.
// `sums` has `planes` times kBlock for each of those.
template <class Multiply>
void each_dot_panel(Cpu& cpu, Range rows, int tokens, int planes, const Multiply& multiply) {
    constexpr int kPanelTokens = 264;  // whose sums fit the L2 cache
    const int threads = cpu.pool.threads(), panels = ceil_div(rows.size, kBlock);
    // Enough tasks to share out evenly, each with enough tokens to repay transposing its panel.
    const int wanted = std::min(ceil_div(3 * threads, panels), ceil_div(tokens, 64));
    const int step = ceil_div(tokens, std::max(wanted, ceil_div(tokens, kPanelTokens)));
    const size_t size = size_t(planes) * step * kBlock;
    int32_t* sums = cpu.sums.get(threads * size);
    cpu.pool.run(panels * ceil_div(tokens, step), [&](int task, int thread) {
        const int first = rows.first + task % panels * kBlock, token = task / panels * step;
        multiply(Range{first, std::min(kBlock, rows.end() - first)},
                 Range{token, std::min(step, tokens - token)}, thread, sums + thread * size);
    });
}

}  // namespace hotcold
