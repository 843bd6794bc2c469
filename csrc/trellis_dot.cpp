#include "trellis_dot.h"

#include <algorithm>
#include <cstring>

#include "trellis_code.h"

namespace hotcold {
namespace {

constexpr int kMostTaskRows = 1024;
constexpr int kTaskBytes = 128 << 10;  // stay in the L2 cache while the tokens take turns
constexpr int kPanelTokens = 264;      // whose sums fit the L2 cache
constexpr int kPanelCentre = 64;       // to which a panel moves the codes of every width

size_t place(const DotTask& task, int token, int row) {
    return size_t(token) * task.rows.count + row;
}

bool wanted(const DotTask& task, int token, int row) {
    return !task.selected ||
           reinterpret_cast<const uint8_t*>(task.selected)[place(task, token, row)];
}

const Group* groups_of(const DotTask& task, int token) {
    return task.groups + size_t(token) * (task.rows.padded / kGroup);
}

// From a row's sum to its output.
float value(const DotTask& task, int token, int row, float sum) {
    const Scaling scaling = task.scalings[token];
    sum = (sum + 0.5f * float(scaling.total)) * scaling.unit * task.rows.scales[row];
    return task.bias ? sum + task.bias[row] : sum;
}

// The run's rows have one width.
void multiply_rows(const Kernels& kernels, const DotTask& task, int token, Range run) {
    const Rows& rows = task.rows;
    int chosen[kMostTaskRows + 1], count = 0;
    for (int r = run.first; r < run.end(); ++r) chosen[count] = r, count += wanted(task, token, r);
    std::fill_n(task.out + place(task, token, run.first), run.size, 0.0f);
    if (!count) return;
    const int bits = rows.trellis_bits(run.first), passes = ceil_div(count, 4);
    const size_t row_bytes = rows.plane_bytes(bits);
    const uint8_t* first = rows.trellis_row(run.first);
    // As in axpy, each of a pass's four places walks through its own quarter of the rows.
    const uint8_t* listed[kMostTaskRows + 4];
    for (int p = 0; p <= passes; ++p)
        for (int i = 0; i < 4; ++i) {
            const int at = std::min(i * passes + std::min(p, passes - 1), count - 1);
            listed[4 * p + i] = first + (chosen[at] - run.first) * row_bytes;
        }
    const Operand operand = {nullptr, groups_of(task, token), task.scalings[token].total, 0};
    for (int p = 0; p < passes; ++p) {
        float sums[4];
        kernels.trellis.dot(bits, listed + 4 * p, row_bytes, rows.padded, operand, sums);
        for (int i = 0, at = p; i < 4 && at < count; ++i, at += passes)
            task.out[place(task, token, chosen[at])] = value(task, token, chosen[at], sums[i]);
    }
}

// Gives each of a block's inputs a row of codes in `out`, with a column for each row of the run.
void transpose_block(const Kernels& kernels, const Rows& rows, Range run, Range inputs,
                     uint8_t (*out)[kBlock]) {
    for (int first = 0; first < round_up(run.size, 64); first += 4) {
        uint8_t codes[4][kBlock];
        int bits = 0;  // the same in all four
        for (int i = 0; i < 4; ++i) {
            const int r = run.first + std::min(first + i, run.size - 1);
            bits = rows.trellis_bits(r);
            const size_t row_bytes = rows.plane_bytes(bits), next = size_t(inputs.end()) * bits / 8;
            const uint8_t* row = rows.trellis_row(r);
            if (next < row_bytes) fetch(row + next, std::min<size_t>(row_bytes - next, 32 * bits));
            kernels.trellis.decode(bits, row, row_bytes, inputs.first, inputs.end(), codes[i]);
        }
        const auto shift = uint8_t(kPanelCentre - trellis_code(bits).centre);
        uint8_t fours[kBlock][4];
        for (int c = 0; c < inputs.size; ++c)
            for (int i = 0; i < 4; ++i) fours[c][i] = codes[i][c] + shift;
        for (int c = 0; c < inputs.size; ++c) memcpy(out[c] + first, fours[c], 4);
    }
}

// `sums` has room for kBlock a token.
void multiply_panel(const Kernels& kernels, const DotTask& task, Range run, Range tokens,
                    int32_t* sums) {
    const int columns = round_up(run.size, 64), padded = task.rows.padded;
    std::fill_n(sums, tokens.size * columns, 0);
    for (int first = 0; first < padded; first += kBlock) {
        const Range inputs = {first, std::min(kBlock, padded - first)};
        alignas(64) uint8_t codes[kBlock][kBlock];
        transpose_block(kernels, task.rows, run, inputs, codes);
        Plane planes[kBlock / kGroup] = {};
        for (int g = 0; g < inputs.size / kGroup; ++g) {
            planes[g].codes = codes[g * kGroup], planes[g].code_bytes = kBlock;
            planes[g].centre = kPanelCentre, planes[g].count = kGroup;
            planes[g].group = first / kGroup + g, planes[g].weight = 1;
        }
        kernels.nibbles.matmul(planes, inputs.size / kGroup, 0, 0, columns,
                               groups_of(task, tokens.first), padded / kGroup, tokens.size, 0,
                               sums);
    }
    for (int t = tokens.first; t < tokens.end(); ++t, sums += columns) {
        float floats[kBlock];
        kernels.nibbles.to_floats(sums, columns, floats);
        for (int r = run.first; r < run.end(); ++r)
            task.out[place(task, t, r)] =
                wanted(task, t, r) ? value(task, t, r, floats[r - run.first]) : 0;
    }
}

}  // namespace

void trellis_dot_by_rows(Cpu& cpu, const DotTask& task) {
    const Rows& rows = task.rows;
    const int most = std::min(kMostTaskRows, ceil_div(rows.count, 4 * cpu.pool.threads()));
    std::vector<Range> runs;
    for (int r = rows.even; r < rows.count; r = runs.back().end()) {
        const int bits = rows.trellis_bits(r),
                  cached = 8 + kTaskBytes / int(rows.plane_bytes(bits));
        runs.push_back({r, std::min({most, cached, rows.trellis_rows(bits).end() - r})});
    }
    cpu.pool.run(int(runs.size()), [&](int index, int) {
        for (int t = 0; t < task.tokens; ++t) multiply_rows(cpu.kernels, task, t, runs[index]);
    });
}

void trellis_dot_by_panels(Cpu& cpu, const DotTask& task) {
    const Rows& rows = task.rows;
    const int threads = cpu.pool.threads(), panels = ceil_div(rows.count - rows.even, kBlock);
    // Enough tasks to share out evenly, each with enough tokens to repay transposing its panel.
    const int wanted_parts = std::min(ceil_div(3 * threads, panels), ceil_div(task.tokens, 64));
    const int parts = std::max(wanted_parts, ceil_div(task.tokens, kPanelTokens));
    const int step = ceil_div(task.tokens, parts);
    int32_t* sums = cpu.sums.get(size_t(threads) * step * kBlock);
    cpu.pool.run(panels * ceil_div(task.tokens, step), [&](int index, int thread) {
        const int first = rows.even + index % panels * kBlock, token = index / panels * step;
        multiply_panel(cpu.kernels, task, {first, std::min(kBlock, rows.count - first)},
                       {token, std::min(step, task.tokens - token)},
                       sums + size_t(thread) * step * kBlock);
    });
}

}  // namespace hotcold
