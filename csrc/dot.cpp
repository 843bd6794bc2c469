// Selected rows times a vector. A batch fetches each row that any token selects once, or, if its
// tokens select many, multiplies whole panels of rows. Both ways give the same bits. Trellis rows
// are left to trellis_dot.h.
#include <algorithm>
#include <cstring>

#include "chooser.h"
#include "multipliers.h"
#include "trellis_code.h"
#include "trellis_dot.h"

namespace hotcold {
namespace {

constexpr int kMostTaskRows = 1024;
constexpr int kTaskBytes = 128 << 10;  // stay in the L2 cache while the tokens take turns
constexpr int kPanelInputs = 512;      // transposed at a time
constexpr int kPanelTokens = 264;      // whose sums fit the L2 cache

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

// Rewrites a thin row as a row of nibbles with the same levels.
template <int Bits>
void thin_to_nibbles(const uint8_t* __restrict thin, int bytes, uint8_t* __restrict out) {
    constexpr int kMask = (1 << Bits) - 1, kLowest = (8 - (1 << Bits) / 2) * 0x11;
    constexpr int kSteps = 4 / Bits;  // runs of nibbles for each thin run
    for (int at = 0; at < bytes; thin += 32)
        for (int step = 0; step < kSteps && at < bytes; ++step, at += 32)
            for (int j = 0; j < 32; ++j) {
                const uint8_t both = thin[j] >> 2 * Bits * step;
                out[at + j] = uint8_t(kLowest + (both & kMask) + ((both >> Bits & kMask) << 4));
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
            const Range all = {0, group_count_};
            const Widths four_bits = {};  // a row's low bits get a sum of their own
            float* own = peaks + size_t(t) * group_count_;
            find_peaks(kernels_, four_bits, nullptr, padded, all, input, own);
            if (rows_.even < rows_.count) limit_peaks(trellis_code(5).centre, all, input, own);
            const float unit = choose_unit(four_bits, own, group_count_);
            scalings_[t] = {unit,
                            round_groups(kernels_, four_bits, unit, all, input, own, groups_of(t))};
        });
    }

    // The (token, row) pairs that are selected among `size` rows.
    int64_t pairs(int first, int size) const {
        if (!selected_) return int64_t(tokens_) * size;
        int64_t total = 0;
        for (int t = 0; t < tokens_; ++t) {
            const auto* flags = reinterpret_cast<const uint8_t*>(selected_) + at(t, first);
            int count = 0;
            for (int r = 0; r < size; ++r) count += flags[r] != 0;
            total += count;
        }
        return total;
    }

    DotTask task() const { return {rows_, bias_, tokens_, selected_, groups_, scalings_, out_}; }

    void by_rows(int64_t chosen) {
        const double share = std::clamp(double(chosen) / rows_.even, 1e-3, 1.0);
        const int most = std::min(kMostTaskRows, ceil_div(rows_.even, 4 * cpu_.pool.threads()));
        const int step = std::min(most, 8 + int(kTaskBytes / share / double(rows_.row_bytes)));
        const size_t room = room_for(step);
        uint8_t* spare = cpu_.nibbles.get(cpu_.pool.threads() * room);
        cpu_.pool.run(ceil_div(rows_.even, step), [&](int task, int thread) {
            const int first = task * step, end = std::min(first + step, rows_.even);
            const uint8_t* lows[kMostTaskRows];
            find_low_rows(first, end, spare + thread * room, lows);
            for (int t = 0; t < tokens_; ++t) multiply_rows(t, first, end, lows);
        });
    }

    void by_panels() {
        const int panels = ceil_div(rows_.even, kBlock);
        // Enough tasks to share out evenly, each with enough tokens to repay transposing its panel.
        const int wanted_parts =
            std::min(ceil_div(3 * cpu_.pool.threads(), panels), ceil_div(tokens_, 64));
        const int parts = std::max(wanted_parts, ceil_div(tokens_, kPanelTokens));
        const int step = ceil_div(tokens_, parts);
        const size_t size = size_t(step) * kBlock;
        int32_t* all_sums = cpu_.sums.get(cpu_.pool.threads() * 2 * size);
        const size_t room = room_for(kBlock);
        uint8_t* spare = cpu_.nibbles.get(cpu_.pool.threads() * room);
        cpu_.pool.run(panels * ceil_div(tokens_, step), [&](int task, int thread) {
            const int first = task % panels * kBlock, token = task / panels * step;
            const int count = std::min(kBlock, rows_.even - first);
            const int refined = std::clamp(rows_.refined() - first, 0, count);
            const int tokens = std::min(step, tokens_ - token);
            int32_t *high = all_sums + thread * 2 * size, *low = high + size;
            const uint8_t* rows[kBlock];
            for (int r = 0; r < count; ++r) rows[r] = rows_.row(first + r);
            multiply_panel(rows, count, token, tokens, high);
            find_low_rows(first, first + count, spare + thread * room, rows);
            if (refined) multiply_panel(rows, refined, token, tokens, low);
            const int columns = round_up(count, 64), low_columns = round_up(refined, 64);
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

    // The bytes that `find_low_rows` needs for so many rows.
    size_t room_for(int rows) const {
        return std::min(rows, rows_.six + rows_.five) * rows_.row_bytes;
    }

    // The low bits, as nibbles, of each refined row from `first` to `end`. A thin row is rewritten
    // into `spare`, unless no token selects it: then its high nibbles fill the place.
    void find_low_rows(int first, int end, uint8_t* spare, const uint8_t** lows) const {
        for (int r = first; r < std::min(end, rows_.refined()); ++r, ++lows) {
            const int bits = rows_.low_bits(r);
            *lows = bits == 4 ? rows_.low_row(r) : rows_.row(r);
            bool needed = false;
            for (int t = 0; bits < 4 && !needed && t < tokens_; ++t) needed = wanted(t, r);
            if (!needed) continue;
            const auto rewrite = bits == 2 ? thin_to_nibbles<2> : thin_to_nibbles<1>;
            rewrite(rows_.low_row(r), int(rows_.row_bytes), spare);
            *lows = spare, spare += rows_.row_bytes;
        }
    }

    // From a row's sums to its output. Only a refined row has a `low` one.
    float value(int token, int row, float sum, const float* low) const {
        if (rotated_) {
            const float half = 0.5f * float(scalings_[token].total);
            const int bits = rows_.low_bits(row);
            sum = bits ? float(1 << bits) * (sum + half) + (*low + half) : sum + half;
            sum = sum * scalings_[token].unit * rows_.scales[row];
        } else if (rows_.format == Format::q4_0) {
            sum = sum * scalings_[token].unit * rows_.top;
        }
        return bias_ ? sum + bias_[row] : sum;
    }

    void multiply_rows(int token, int first, int end, const uint8_t* const* lows) const {
        int chosen[kMostTaskRows + 1], found = 0;
        for (int r = first; r < end; ++r) chosen[found] = r, found += wanted(token, r);
        std::fill(out_ + at(token, first), out_ + at(token, end), 0.0f);
        if (!found) return;
        const uint8_t* stored[2 * kMostTaskRows];
        for (int i = 0; i < found; ++i) stored[i] = rows_.row(chosen[i]);
        int count = found;
        for (int i = 0; i < found && chosen[i] < rows_.refined(); ++i)
            stored[count++] = lows[chosen[i] - first];

        // As in axpy, each of a pass's four places walks through its own quarter of the rows.
        const int passes = ceil_div(count, 4);
        const uint8_t* rows[2 * kMostTaskRows + 4];
        for (int p = 0; p <= passes; ++p)
            for (int i = 0; i < 4; ++i)
                rows[4 * p + i] = stored[std::min(i * passes + std::min(p, passes - 1), count - 1)];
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
            out_[at(token, chosen[i])] = value(token, chosen[i], sums[i], sums + found + i);
    }

    // sums (tokens, count rounded up to 64) = the rows times each token. Pads `rows` as far.
    void multiply_panel(const uint8_t** rows, int count, int token, int tokens,
                        int32_t* sums) const {
        constexpr int kGroups = kPanelInputs / kGroup;
        const int columns = round_up(count, 64);
        std::fill(rows + count, rows + columns, rows[count - 1]);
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
            Plane planes[kGroups] = {};
            for (int g = 0; g < groups; ++g) {
                planes[g].rows = nibbles[g], planes[g].count = kGroup;
                planes[g].group = start + g, planes[g].weight = 1, planes[g].centre = 8;
                if (!rotated_) planes[g].scales = scales[g];
            }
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
    const Timed timed(cpu, Stage::products);
    Dot product(cpu, rows, bias, tokens, selected, out);
    product.read_inputs(x);
    const int64_t even = product.pairs(0, rows.even);
    Reads reads;
    reads.tokens = tokens;
    cpu.bytes_read += even * int64_t(rows.row_bytes);
    int first = 0;
    for (const int size : {rows.wide, rows.six, rows.five}) {
        cpu.bytes_read += product.pairs(first, size) * int64_t(rows.low_bytes(first));
        first += size;
    }
    for (int bits = 2; bits <= 5; ++bits) {
        const Range run = rows.trellis_rows(bits);
        const int64_t chosen = product.pairs(run.first, run.size);
        reads.trellis_rows += chosen, cpu.bytes_read += chosen * int64_t(rows.plane_bytes(bits));
    }
    reads.rows = even + reads.trellis_rows;
    cpu.weights_skipped += (int64_t(tokens) * rows.count - reads.rows) * rows.length;
    const bool dense = choose_for_dot(rows, reads, method) == Method::dense;
    if (rows.even > 0) dense ? product.by_panels() : product.by_rows(even);
    if (rows.even < rows.count)
        (dense ? trellis_dot_by_panels : trellis_dot_by_rows)(cpu, product.task());
}

}  // namespace hotcold
