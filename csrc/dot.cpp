// Selected rows times a vector. A batch fetches each row that any token selects once, or, if its
// tokens select many, multiplies whole panels of rows. Both ways give the same bits.
#include <algorithm>
#include <cstring>

#include "operators.h"

namespace hotcold {
namespace {

constexpr int kMostTaskRows = 1024;
constexpr int kTaskBytes = 128 << 10;  // stay in the L2 cache while the tokens take turns
constexpr int kPanelInputs = 512;      // transposed at a time
constexpr int kPanelTokens = 264;      // whose sums fit the L2 cache

// Costs in units of one row times one token in a panel, measured with AVX2.
constexpr double kTransposeCost = 24, kRotatedCost = 1.7, kBlocksCost = 2.6;

// Gives each input of a run of bytes a row of nibbles, with a column for each of 64 stored rows.
// A byte's low nibble is input j of the run, and its high one input j + Run.
template <int Run>
void transpose(const uint8_t* const* rows, size_t offset, uint8_t* out) {
    for (int r = 0; r < 32; ++r) {
        const uint8_t *a = rows[r] + offset, *b = rows[r + 32] + offset;
        uint8_t pairs[2 * Run];
        for (int j = 0; j < Run; ++j) {
            pairs[j] = uint8_t((a[j] & 15) | b[j] << 4);
            pairs[j + Run] = uint8_t(a[j] >> 4 | (b[j] & 240));
        }
#pragma GCC unroll 16
        for (int j = 0; j < 2 * Run; ++j) out[j * (kBlock / 2) + r] = pairs[j];
    }
}

class Dot {
public:
    Dot(Cpu& cpu, const Rows& rows, const float* bias, int tokens, const bool* selected, float* out)
        : cpu_(cpu),
          kernels_(cpu.kernels),
          rows_(rows),
          bias_(bias),
          tokens_(tokens),
          selected_(selected),
          out_(out),
          rotated_(rows.format == Format::rotated),
          group_count_(rows.padded / kGroup),
          inputs_(cpu.inputs.get(size_t(tokens) * rows.padded)),
          groups_(cpu.groups.get(size_t(tokens) * group_count_)),
          scalings_(cpu.scalings.get(tokens)) {}

    // Pads the inputs, and for all but f16 rows, rounds them to groups_.
    void read_inputs(const float* x) {
        const int padded = rows_.padded;
        float* peaks = cpu_.partial.get(size_t(tokens_) * group_count_);
        cpu_.pool.run(tokens_, [&](int t, int) {
            float* input = inputs_ + size_t(t) * padded;
            std::fill(std::copy_n(x + size_t(t) * rows_.length, rows_.length, input),
                      input + padded, 0.0f);
            if (rows_.format == Format::f16) return;
            if (rotated_) {
                for (int c = 0; c < padded; ++c) input[c] *= rows_.columns[c];
                for (int c = 0; c < padded; c += block_size(padded - c))
                    kernels_.hadamard(input + c, block_size(padded - c));
            }
            scalings_[t] = quantize(kernels_, input, nullptr, padded, 0,
                                    peaks + size_t(t) * group_count_, groups_of(t));
        });
    }

    // The (token, row) pairs that are selected among the first rows.
    int64_t pairs(int first_rows) const {
        if (!selected_) return int64_t(tokens_) * first_rows;
        int64_t total = 0;
        for (int t = 0; t < tokens_; ++t) {
            const auto* flags = reinterpret_cast<const uint8_t*>(selected_) + at(t, 0);
            int count = 0;
            for (int r = 0; r < first_rows; ++r) count += flags[r] != 0;
            total += count;
        }
        return total;
    }

    void by_rows(int64_t chosen) {
        const double share = std::clamp(double(chosen) / rows_.count, 1e-3, 1.0);
        const int most = std::min(kMostTaskRows, ceil_div(rows_.count, 4 * cpu_.pool.threads()));
        const int step = std::min(most, 8 + int(kTaskBytes / share / double(rows_.row_bytes)));
        cpu_.pool.run(ceil_div(rows_.count, step), [&](int task, int) {
            const int first = task * step, end = std::min(first + step, rows_.count);
            for (int t = 0; t < tokens_; ++t) multiply_rows(t, first, end);
        });
    }

    void by_panels() {
        const int panels = ceil_div(rows_.count, kBlock);
        // Enough tasks to share out evenly, each with enough tokens to repay transposing its panel.
        const int wanted_parts =
            std::min(ceil_div(3 * cpu_.pool.threads(), panels), ceil_div(tokens_, 64));
        const int parts = std::max(wanted_parts, ceil_div(tokens_, kPanelTokens));
        const int step = ceil_div(tokens_, parts);
        const size_t size = size_t(step) * kBlock;
        int32_t* all_sums = cpu_.sums.get(cpu_.pool.threads() * 2 * size);
        cpu_.pool.run(panels * ceil_div(tokens_, step), [&](int task, int thread) {
            const int first = task % panels * kBlock, token = task / panels * step;
            const int count = std::min(kBlock, rows_.count - first);
            const int wide = std::clamp(rows_.wide - first, 0, count);
            const int tokens = std::min(step, tokens_ - token);
            int32_t *high = all_sums + thread * 2 * size, *low = high + size;
            multiply_panel(first, count, token, tokens, high);
            if (wide) multiply_panel(rows_.count + first, wide, token, tokens, low);
            const int columns = round_up(count, 64), low_columns = round_up(wide, 64);
            for (int t = 0; t < tokens; ++t) {
                float highs[kBlock], lows[kBlock];
                kernels_.nibbles.to_floats(high + t * columns, columns, highs);
                kernels_.nibbles.to_floats(low + t * low_columns, low_columns, lows);
                for (int i = 0; i < count; ++i) {
                    const float result = value(token + t, first + i, highs[i], lows + i);
                    out_[at(token + t, first + i)] = wanted(token + t, first + i) ? result : 0;
                }
            }
        });
    }

private:
    Group* groups_of(int token) const { return groups_ + size_t(token) * group_count_; }
    size_t at(int token, int row) const { return size_t(token) * rows_.count + row; }
    bool wanted(int token, int row) const {
        return !selected_ || reinterpret_cast<const uint8_t*>(selected_)[at(token, row)];
    }

    // From a row's sums to its output. Only an 8-bit row has a `low` one.
    float value(int token, int row, float sum, const float* low) const {
        if (rotated_) {
            const float half = 0.5f * float(scalings_[token].total);
            sum = row < rows_.wide ? 16 * (sum + half) + (*low + half) : sum + half;
            sum = sum * scalings_[token].unit * rows_.scales[row];
        } else if (rows_.format == Format::q4_0) {
            sum = sum * scalings_[token].unit * rows_.top;
        }
        return bias_ ? sum + bias_[row] : sum;
    }

    void multiply_rows(int token, int first, int end) const {
        int stored[2 * kMostTaskRows], found = 0;
        for (int r = first; r < end; ++r) stored[found] = r, found += wanted(token, r);
        std::fill(out_ + at(token, first), out_ + at(token, end), 0.0f);
        if (!found) return;
        int count = found;
        for (int i = 0; i < found && stored[i] < rows_.wide; ++i)
            stored[count++] = rows_.count + stored[i];

        // As in axpy, each of a pass's four places walks through its own quarter of the rows.
        const int passes = ceil_div(count, 4);
        const uint8_t* rows[2 * kMostTaskRows + 4];
        for (int p = 0; p <= passes; ++p)
            for (int i = 0; i < 4; ++i)
                rows[4 * p + i] =
                    rows_.row(stored[std::min(i * passes + std::min(p, passes - 1), count - 1)]);
        const Operand operand = {inputs_ + size_t(token) * rows_.padded, groups_of(token),
                                 rows_.format == Format::f16 ? 0 : scalings_[token].total,
                                 rows_.inverse_top()};
        const auto kernel = rotated_ ? kernels_.nibbles.dot : rows_.floats(kernels_).dot;
        float sums[2 * kMostTaskRows];
        for (int p = 0; p < passes; ++p) {
            float four[4];
            kernel(rows + 4 * p, rows_.padded, operand, four);
            for (int i = 0; i < 4; ++i) sums[i * passes + p] = four[i];
        }
        for (int i = 0; i < found; ++i)
            out_[at(token, stored[i])] = value(token, stored[i], sums[i], sums + found + i);
    }

    // sums (tokens, count rounded up to 64) = the stored rows from `first` times each token.
    void multiply_panel(int first, int count, int token, int tokens, int32_t* sums) const {
        constexpr int kGroups = kPanelInputs / kGroup;
        const int columns = round_up(count, 64);
        const uint8_t* rows[kBlock];
        for (int r = 0; r < columns; ++r) rows[r] = rows_.row(first + std::min(r, count - 1));
        std::fill_n(sums, tokens * columns, 0);
        alignas(64) uint8_t nibbles[kGroups][kGroup * kBlock / 2], scales[kGroups][2 * kBlock];
        for (int start = 0; start < group_count_; start += kGroups) {
            const int groups = std::min(kGroups, group_count_ - start);
            for (int r = 0; r < columns; r += 64)
                for (int g = 0; g < groups; g += 1 + rotated_) {
                    uint8_t* out =
                        reinterpret_cast<uint8_t*>(nibbles) + g * sizeof *nibbles + r / 2;
                    if (rotated_) {
                        transpose<32>(rows + r, size_t(start + g) * 16, out);
                        continue;
                    }
                    const size_t block = size_t(start + g) * 18;
                    transpose<16>(rows + r, block + 2, out);
                    for (int i = r; i < r + 64; ++i) memcpy(scales[g] + 2 * i, rows[i] + block, 2);
                }
            Plane planes[kGroups];
            for (int g = 0; g < groups; ++g)
                planes[g] = {nibbles[g], kGroup, start + g, 1, rotated_ ? nullptr : scales[g]};
            kernels_.nibbles.matmul(planes, groups, kBlock / 2, 0, columns, groups_of(token),
                                    group_count_, tokens, rows_.inverse_top(), sums);
        }
    }

    Cpu& cpu_;
    const Kernels& kernels_;
    const Rows& rows_;
    const float* const bias_;
    const int tokens_;
    const bool* const selected_;
    float* const out_;
    const bool rotated_;
    const int group_count_;
    float* const inputs_;
    Group* const groups_;
    Scaling* const scalings_;
};

}  // namespace

void dot(Cpu& cpu, const Rows& rows, const float* bias, const float* x, int tokens,
         const bool* selected, Method method, float* out) {
    if (tokens == 0) return;
    Dot product(cpu, rows, bias, tokens, selected, out);
    product.read_inputs(x);
    const int64_t chosen = product.pairs(rows.count);
    cpu.weights_skipped += (int64_t(tokens) * rows.count - chosen) * rows.length;
    cpu.bytes_read += (chosen + product.pairs(rows.wide)) * int64_t(rows.row_bytes);
    const double cost = rows.format == Format::rotated ? kRotatedCost : kBlocksCost;
    if (method == Method::automatic)
        method = cost * double(chosen) > (tokens + kTransposeCost) * rows.count ? Method::dense
                                                                                : Method::sparse;
    if (method == Method::dense && rows.format != Format::f16)
        product.by_panels();
    else
        product.by_rows(chosen);
}

}  // namespace hotcold
