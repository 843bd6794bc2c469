// Selected rows times a vector. In a batch, each row that any token selects is fetched once.
#include <algorithm>

#include "operators.h"

namespace hotcold {

void dot(Cpu& cpu, const Rows& rows, const float* x, int tokens, const bool* selected, float* out) {
    const Kernels& kernels = cpu.kernels;
    const bool rotated = rows.format == Format::rotated;
    const int padded = rows.padded, group_count = padded / kGroup;
    float* inputs = cpu.inputs.get(size_t(tokens) * padded);
    float* peaks = cpu.partial.get(size_t(tokens) * group_count);
    Group* groups = cpu.groups.get(size_t(tokens) * group_count);
    Scaling* scalings = cpu.scalings.get(tokens);

    cpu.pool.run(tokens, [&](int t, int) {
        float* input = inputs + size_t(t) * padded;
        std::fill(std::copy_n(x + size_t(t) * rows.length, rows.length, input), input + padded,
                  0.0f);
        if (!rotated) return;
        for (int c = 0; c < padded; ++c) input[c] *= rows.columns[c];
        for (int c = 0; c < padded; c += block_size(padded - c))
            kernels.hadamard(input + c, block_size(padded - c));
        const size_t first = size_t(t) * group_count;
        scalings[t] = quantize(kernels, input, nullptr, padded, 0, peaks + first, groups + first);
    });

    // Row r times the `count` tokens listed in `which`.
    const auto multiply = [&](int r, const int* which, int count) {
        const Group* operands[kDotTokens];
        uint32_t high[kDotTokens], low[kDotTokens];
        const int next = std::min(r + 1, rows.count - 1);
        for (int i = 0; i < count; ++i) operands[i] = groups + size_t(which[i]) * group_count;
        kernels.nibbles.dot(rows.row(r), rows.row(next), padded, operands, count, high);
        if (r < rows.wide) {
            const uint8_t* after = rows.row(rows.count + std::min(next, rows.wide - 1));
            kernels.nibbles.dot(rows.row(rows.count + r), after, padded, operands, count, low);
        }
        for (int i = 0; i < count; ++i) {
            const Scaling scaling = scalings[which[i]];
            const auto centred = [&](uint32_t sum) {
                return int32_t(sum - 8 * uint32_t(scaling.total)) + 0.5 * scaling.total;
            };
            const double sum =
                r < rows.wide ? 16 * centred(high[i]) + centred(low[i]) : centred(high[i]);
            out[size_t(which[i]) * rows.count + r] = float(sum) * scaling.unit * rows.scales[r];
        }
    };

    // A task's rows stay in the L2 cache while its tokens take turns.
    const int step =
        std::clamp(int((128 << 10) / rows.row_bytes), 1, ceil_div(rows.count, cpu.pool.threads()));
    cpu.pool.run(ceil_div(rows.count, step), [&](int task, int) {
        int64_t read = 0;
        for (int first = 0; first < tokens; first += kDotTokens)
            for (int r = task * step; r < std::min((task + 1) * step, rows.count); ++r) {
                int which[kDotTokens], count = 0;
                for (int t = first; t < std::min(first + kDotTokens, tokens); ++t) {
                    const size_t at = size_t(t) * rows.count + r;
                    if (selected && !selected[at])
                        out[at] = 0;
                    else if (rotated)
                        which[count++] = t;
                    else
                        out[at] = rows.floats(kernels).dot(rows.row(r), padded,
                                                           inputs + size_t(t) * padded),
                        ++read;
                }
                if (count) multiply(r, which, count);
                read += count * (r < rows.wide ? 2 : 1);
            }
        cpu.bytes_read += read * rows.row_bytes;
    });
}

}  // namespace hotcold
