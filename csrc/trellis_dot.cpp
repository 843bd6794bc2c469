#include "trellis_dot.h"

#include <algorithm>
#include <cstring>

#include "trellis_code.h"

namespace hotcold {
namespace {

constexpr int kPanelCentre = 64;  // to which a panel moves the codes of every width

// From a row's sum to its output.
float value(const DotTask& task, int token, int row, float sum) {
    const Scaling scaling = task.scalings[token];
    sum = (sum + 0.5f * float(scaling.total)) * scaling.unit * task.rows.scales[row];
    return task.bias ? sum + task.bias[row] : sum;
}

// The run's rows have one width, and the tokens select the same ones.
void multiply_rows(const Kernels& kernels, const DotTask& task, Range tokens, Range run) {
    const Rows& rows = task.rows;
    int chosen[kMostTaskRows + 1];
    const int count = task.choose(tokens.first, run, chosen), bits = rows.trellis_bits(run.first);
    if (!count) return;
    const size_t row_bytes = rows.plane_bytes(bits);
    const uint8_t* first = rows.trellis_row(run.first);
    fetch(rows.scales + run.first, run.size);
    Operand operands[kSharing];
    for (int t = tokens.first; t < tokens.end(); ++t)
        operands[t - tokens.first] = {nullptr, task.groups_of(t), task.scalings[t].total, 0};
    float sums[kSharing * kMostTaskRows];
    dot_in_quarters(
        count, tokens.size, [&](int i) { return first + (chosen[i] - run.first) * row_bytes; },
        [&](const uint8_t* const* four, float* out) {
            kernels.trellis.dot(bits, four, row_bytes, rows.padded, operands, tokens.size, out);
        },
        sums);
    const float* sum = sums;
    for (int t = tokens.first; t < tokens.end(); ++t)
        for (int i = 0; i < count; ++i)
            task.out[task.place(t, chosen[i])] = value(task, t, chosen[i], *sum++);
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
        task.multiply(kernels, planes, inputs.size / kGroup, columns, tokens, sums);
    }
    for (int t = tokens.first; t < tokens.end(); ++t, sums += columns) {
        float floats[kBlock];
        kernels.nibbles.to_floats(sums, columns, floats);
        for (int r = run.first; r < run.end(); ++r)
            task.out[task.place(t, r)] =
                task.wanted(t, r) ? value(task, t, r, floats[r - run.first]) : 0;
    }
}

}  // namespace

void trellis_dot_by_rows(Cpu& cpu, const DotTask& task) {
    const Rows& rows = task.rows;
    const int most = std::min(kMostTaskRows, ceil_div(rows.count, 4 * cpu.pool.threads()));
    // Rows that tokens take turns at must stay in the cache. Otherwise long runs read faster.
    const int sharing = task.selected ? 1 : kSharing;
    const int bytes = task.tokens > sharing ? kTaskBytes : 4 * kTaskBytes;
    std::vector<Range> runs;
    for (int r = rows.even; r < rows.count; r = runs.back().end()) {
        const int bits = rows.trellis_bits(r), cached = 8 + bytes / int(rows.plane_bytes(bits));
        runs.push_back({r, std::min({most, cached, rows.trellis_rows(bits).end() - r})});
    }
    cpu.pool.run(int(runs.size()), [&](int index, int) {
        for (int t = 0; t < task.tokens; t += sharing)
            multiply_rows(cpu.kernels, task, {t, std::min(sharing, task.tokens - t)}, runs[index]);
    });
}

void trellis_dot_by_panels(Cpu& cpu, const DotTask& task) {
    const Range rows = {task.rows.even, task.rows.count - task.rows.even};
    each_dot_panel(cpu, rows, task.tokens, 1, [&](Range run, Range tokens, int, int32_t* sums) {
        multiply_panel(cpu.kernels, task, run, tokens, sums);
    });
}

}  // namespace hotcold
