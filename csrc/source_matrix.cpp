#include "source_matrix.h"

#include <cstring>

namespace hotcold {
namespace {

constexpr int kTaskRows = 96;     // a span of each stays in the L2 cache
constexpr int kTaskPanels = 128;  // at most, which bounds a thread's sums
constexpr int kSquare = 64;       // rows and columns that are transposed at a time
constexpr int kEarly = 8;         // columns

// (spans, panels). Tokens past the last are zeros.
const SourcePanel* make_panels(Cpu& cpu, const float* x, int tokens, int inputs) {
    const int count = ceil_div(tokens, kSourceTokens), spans = ceil_div(inputs, kSourceSpan);
    auto* panels = reinterpret_cast<SourcePanel*>(
        cpu.nibbles.get(size_t(count) * spans * sizeof(SourcePanel)));
    cpu.pool.run(count * spans, [&](int task, int) {
        const int first = task / count * kSourceSpan, size = std::min(kSourceSpan, inputs - first);
        SourcePanel& panel = panels[task];
        for (int t = 0, token = task % count * kSourceTokens; t < kSourceTokens; ++t, ++token) {
            int16_t values[kSourceSpan] = {};
            panel.steps[t] = token < tokens ? cpu.kernels.source.narrow(
                                                  x + size_t(token) * inputs + first, size, values)
                                            : 0;
            for (int p = 0; p < ceil_div(size, 2); ++p)
                memcpy(&panel.pairs[p][t], values + 2 * p, sizeof(int32_t));
        }
    });
    return panels;
}

// A row of a matrix, and where it goes.
struct Move {
    int64_t from;  // floats after the matrix's start
    float* to;
};

// Some columns of up to kSquare rows, in rising order. A source's matrix is transposed, so its
// columns lie far apart: each is read once, and asked for early.
void gather(const StridedMatrix& matrix, const Move* moves, int rows, Range columns) {
    int64_t lines[kSquare];
    int count = 0;
    for (int r = 0; r < rows; ++r)
        if (!count || moves[r].from >= lines[count - 1] + 16 || r == rows - 1)
            lines[count++] = moves[r].from;

    float square[kSquare][kSquare + 1];
    for (int first = columns.first; first < columns.end(); first += kSquare) {
        const int size = std::min(kSquare, columns.end() - first);
        for (int c = 0; c < size; ++c) {
            const float* column = matrix.data + (first + c) * matrix.column_stride;
            for (int i = 0; first + c + kEarly < matrix.length && i < count; ++i)
                __builtin_prefetch(column + kEarly * matrix.column_stride + lines[i], 0, 2);
#pragma GCC unroll 8
            for (int r = 0; r < rows; ++r) square[r][c] = column[moves[r].from];
        }
        for (int r = 0; r < rows; ++r) std::copy_n(square[r], size, moves[r].to + first);
    }
}

}  // namespace

void source_product(Cpu& cpu, const float* matrix, int outputs, int inputs, const float* bias,
                    const float* x, int tokens, float* out) {
    const SourceKernels& kernels = cpu.kernels.source;
    const SourcePanel* panels = make_panels(cpu, x, tokens, inputs);
    const int count = ceil_div(tokens, kSourceTokens), most = std::min(count, kTaskPanels);
    const int blocks = ceil_div(outputs, kTaskRows);
    constexpr size_t kSums = kTaskRows * kSourceTokens, kValues = kTaskRows * kSourceSpan;
    float* all_sums = cpu.partial.get(cpu.pool.threads() * kSums * most);
    int16_t* all_values = cpu.narrow_sums.get(cpu.pool.threads() * kValues);
    cpu.pool.run(blocks * ceil_div(count, most), [&](int task, int thread) {
        const int row = task % blocks * kTaskRows, rows = std::min(kTaskRows, outputs - row);
        const int panel = task / blocks * most, own = std::min(most, count - panel);
        float *sums = all_sums + thread * kSums * most, steps[kTaskRows] = {};
        int16_t* values = all_values + thread * kValues;
        std::fill_n(sums, kSums * own, 0.0f);
        std::fill(values + rows * kSourceSpan, values + kValues, int16_t(0));
        for (int first = 0; first < inputs; first += kSourceSpan) {
            const int size = std::min(kSourceSpan, inputs - first);
            for (int r = 0; r < rows; ++r) {
                const float* span = matrix + size_t(row + r) * inputs + first;
                if (r + 1 < rows) fetch(span + inputs, size);
                steps[r] = kernels.narrow(span, size, values + r * kSourceSpan);
            }
            const SourcePanel* met = panels + size_t(first / kSourceSpan) * count + panel;
            for (int p = 0; p < own; ++p)
                for (int r = 0; r < rows; r += kSourceRows)
                    kernels.multiply(values + r * kSourceSpan, steps + r, met[p], size,
                                     sums + p * kSums + r * kSourceTokens);
        }
        const int start = panel * kSourceTokens;
        for (int t = 0; t < std::min(own * kSourceTokens, tokens - start); ++t) {
            const float* sum = sums + t / kSourceTokens * kSums + t % kSourceTokens;
            float* target = out + size_t(start + t) * outputs + row;
            for (int r = 0; r < rows; ++r)
                target[r] = sum[r * kSourceTokens] + (bias ? bias[row + r] : 0.0f);
        }
    });
}

void rotate_rows(Cpu& cpu, const StridedMatrix& matrix, const int32_t* which, int count,
                 const float* factors, float* out) {
    const int padded = round_up(matrix.length, 64);
    std::vector<Move> moves(count);
    for (int r = 0; r < count; ++r)
        moves[r] = {which[r] * matrix.row_stride, out + size_t(r) * padded};
    std::sort(moves.begin(), moves.end(), [](Move a, Move b) { return a.from < b.from; });
    cpu.pool.run(ceil_div(padded, kBlock), [&](int task, int) {
        const int first = task * kBlock, end = std::min(first + kBlock, padded);
        const int stored = std::min(end, matrix.length);
        for (int row = 0; row < count; row += kSquare) {
            const int rows = std::min(kSquare, count - row);
            if (matrix.column_stride != 1)
                gather(matrix, &moves[row], rows, {first, stored - first});
            for (int r = row; r < row + rows; ++r) {
                float* x = moves[r].to;
                if (matrix.column_stride == 1)
                    std::copy_n(matrix.data + moves[r].from + first, stored - first, x + first);
                std::fill(x + stored, x + end, 0.0f);
                for (int c = first; c < stored; ++c) x[c] *= factors[c];
                for (int c = first; c < end; c += block_size(end - c))
                    cpu.kernels.hadamard(x + c, block_size(end - c), 0);
            }
        }
    });
}

}  // namespace hotcold
