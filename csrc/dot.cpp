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

constexpr int kPanelInputs = 512;  // transposed at a time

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
    Dot(Cpu& cpu, const DotTask& task)
        : cpu_(cpu),
          kernels_(cpu.kernels),
          task_(task),
          rows_(task.rows),
          tokens_(task.tokens),
          rotated_(rows_.format == Format::rotated),
          group_count_(rows_.padded / kGroup),
          inputs_(cpu.inputs.get(size_t(tokens_) * rows_.padded)) {}

    // Pads the inputs, and for all but f16 rows, rounds them to groups.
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
                    kernels_.hadamard(input + c, block_size(padded - c), 0);
            }
            const Range all = {0, group_count_};
            const Widths four_bits = {};  // a row's low bits get a sum of their own
            float* own = peaks + size_t(t) * group_count_;
            find_peaks(kernels_, four_bits, nullptr, padded, all, input, own);
            if (rows_.even < rows_.count) limit_peaks(trellis_code(5).centre, all, input, own);
            const float unit = choose_unit(four_bits, own, group_count_);
            task_.scalings[t] = {
                unit, round_groups(kernels_, four_bits, unit, all, input, own, task_.groups_of(t))};
        });
    }

    // The (token, row) pairs that are selected among `size` rows.
    int64_t pairs(int first, int size) const {
        if (!task_.selected) return int64_t(tokens_) * size;
        int64_t total = 0;
        for (int t = 0; t < tokens_; ++t) {
            const auto* flags =
                reinterpret_cast<const uint8_t*>(task_.selected) + task_.place(t, first);
            int count = 0;
            for (int r = 0; r < size; ++r) count += flags[r] != 0;
            total += count;
        }
        return total;
    }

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
        const size_t room = room_for(kBlock);
        uint8_t* spare = cpu_.nibbles.get(cpu_.pool.threads() * room);
        each_dot_panel(cpu_, {0, rows_.even}, tokens_, 2,
                       [&](Range run, Range tokens, int thread, int32_t* sums) {
                           finish_panel(run, tokens, spare + thread * room, sums);
                       });
    }

private:
    // `high` has room for the sums of the high nibbles, and then for those of the low ones.
    void finish_panel(Range run, Range tokens, uint8_t* spare, int32_t* high) const {
        const int refined = std::clamp(rows_.refined() - run.first, 0, run.size);
        int32_t* low = high + tokens.size * kBlock;
        const uint8_t* rows[kBlock];
        for (int r = 0; r < run.size; ++r) rows[r] = rows_.row(run.first + r);
        multiply_panel(rows, run.size, tokens.first, tokens.size, high);
        find_low_rows(run.first, run.end(), spare, rows);
        if (refined) multiply_panel(rows, refined, tokens.first, tokens.size, low);
        const int columns = round_up(run.size, 64), low_columns = round_up(refined, 64);
        for (int t = tokens.first; t < tokens.end(); ++t, high += columns, low += low_columns) {
            float highs[kBlock], lows[kBlock];
            kernels_.nibbles.to_floats(high, columns, highs);
            kernels_.nibbles.to_floats(low, low_columns, lows);
            for (int i = 0, r = run.first; i < run.size; ++i, ++r)
                task_.out[task_.place(t, r)] =
                    task_.wanted(t, r) ? value(t, r, highs[i], lows + i) : 0;
        }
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
            for (int t = 0; bits < 4 && !needed && t < tokens_; ++t) needed = task_.wanted(t, r);
            if (!needed) continue;
            const auto rewrite = bits == 2 ? thin_to_nibbles<2> : thin_to_nibbles<1>;
            rewrite(rows_.low_row(r), int(rows_.row_bytes), spare);
            *lows = spare, spare += rows_.row_bytes;
        }
    }

    // From a row's sums to its output. Only a refined row has a `low` one.
    float value(int token, int row, float sum, const float* low) const {
        if (rotated_) {
            const float half = 0.5f * float(task_.scalings[token].total);
            const int bits = rows_.low_bits(row);
            sum = bits ? float(1 << bits) * (sum + half) + (*low + half) : sum + half;
            sum = sum * task_.scalings[token].unit * rows_.scales[row];
        } else if (rows_.format == Format::q4_0) {
            sum = sum * task_.scalings[token].unit * rows_.top;
        }
        return task_.bias ? sum + task_.bias[row] : sum;
    }

    void multiply_rows(int token, int first, int end, const uint8_t* const* lows) const {
        int chosen[kMostTaskRows + 1];
        const int found = task_.choose(token, {first, end - first}, chosen);
        if (!found) return;
        const uint8_t* stored[2 * kMostTaskRows];
        for (int i = 0; i < found; ++i) stored[i] = rows_.row(chosen[i]);
        int count = found;
        for (int i = 0; i < found && chosen[i] < rows_.refined(); ++i)
            stored[count++] = lows[chosen[i] - first];

        const Operand operand = {inputs_ + size_t(token) * rows_.padded, task_.groups_of(token),
                                 rows_.format == Format::f16 ? 0 : task_.scalings[token].total,
                                 rows_.inverse_top()};
        const auto kernel = rotated_ ? kernels_.nibbles.dot : rows_.floats(kernels_).dot;
        float sums[2 * kMostTaskRows];
        dot_in_quarters(
            count, 1, [&](int i) { return stored[i]; },
            [&](const uint8_t* const* four, float* out) {
                kernel(four, rows_.padded, operand, out);
            },
            sums);
        for (int i = 0; i < found; ++i)
            task_.out[task_.place(token, chosen[i])] =
                value(token, chosen[i], sums[i], sums + found + i);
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
            task_.multiply(kernels_, planes, groups, columns, {token, tokens}, sums);
        }
    }

    Cpu& cpu_;
    const Kernels& kernels_;
    const DotTask& task_;
    const Rows& rows_;
    const int tokens_;
    const bool rotated_;
    const int group_count_;
    float* const inputs_;
};

}  // namespace

void dot(Cpu& cpu, const Rows& rows, const float* bias, const float* x, int tokens,
         const bool* selected, Method method, float* out) {
    if (tokens == 0) return;
    const Timed timed(cpu, Stage::products);
    Group* groups = cpu.groups.get(size_t(tokens) * (rows.padded / kGroup));
    const DotTask task = {rows, bias, tokens, selected, groups, cpu.scalings.get(tokens), out};
    Dot product(cpu, task);
    product.read_inputs(x);
    const int64_t even = product.pairs(0, rows.even);
    Reads reads;
    reads.tokens = tokens, reads.whole = !selected;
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
    if (rows.even < rows.count) (dense ? trellis_dot_by_panels : trellis_dot_by_rows)(cpu, task);
}

}  // namespace hotcold
