// A weighted sum of rows: `axpy` streams the selected rows for a few tokens, `matmul` works
// through panels of all rows for many.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"

namespace hotcold {
namespace {

// Costs in units of one row times one token in matmul, measured with AVX2.
constexpr double kUnpackCost = 10, kNibbleCost = 2.3, kFloatCost = 4;
constexpr int kMostAxpyTokens = 32;      // whose sums stay in the cache
constexpr int kSharedBytes = 128 << 10;  // of rows that stay in the cache between tokens
constexpr int kPanelTokens = 132;        // whose sums for one block fit the L2 cache
constexpr int kRunPlanes = 64;           // the most in one task of axpy

struct Range {
    int first, size;
};

std::vector<Range> column_blocks(const Rows& rows) {
    std::vector<Range> blocks;
    for (int c = 0; c < rows.padded; c += blocks.back().size) {
        const int left = rows.padded - c;
        blocks.push_back({c, rows.nibbles() ? block_size(left) : std::min(left, kBlock)});
    }
    return blocks;
}

// Those of high nibbles come first, then the 8-bit rows' low ones.
Plane plane_of(const Rows& rows, int index) {
    const int r = index * kGroup, low = r - round_up(rows.count, kGroup);
    if (low >= 0)
        return {rows.row(rows.count + low), std::min(kGroup, rows.wide - low), index, 1, nullptr};
    return {rows.row(r), std::min(kGroup, rows.count - r), index, r < rows.wide ? 16 : 1,
            rows.format == Format::q4_0_t ? rows.row(rows.count + 4 * index) : nullptr};
}

// Appends passes over the plane's rows whose multiplier is not zero. Returns the new end.
Pass* list_passes(const Plane& plane, const Group& group, size_t row_bytes, Pass* pass) {
    int chosen[kGroup], found = 0;
    for (int r = 0; r < plane.count; ++r) {
        chosen[found] = r;
        found += group.values[r] != 0;
    }
    // Each of a pass's four places walks through its own quarter of the rows. Four long streams
    // suit the hardware's prefetcher far better than four neighbouring short rows.
    const int passes = ceil_div(found, 4);
    for (int p = 0; p < passes; ++p, ++pass) {
        for (int i = 0, at = p; i < 4; ++i, at += passes) {
            const int r = chosen[at < found ? at : p];
            pass->rows[i] = plane.rows + r * row_bytes;
            pass->values[i] = at < found ? group.values[r] : 0;
        }
        pass->start = group.start;
        pass->scales = plane.scales;
        pass->scale = p + 1 < passes ? 0 : int16_t(group.scale * plane.weight);
    }
    return pass;
}

int count_nonzero(const float* values, int count) {
    int found = 0;
    for (int i = 0; i < count; ++i) found += values[i] != 0;
    return found;
}

// Flags the values that are not zero and, if there are norms, reach the threshold. Counts them.
int flag_large(const float* values, const float* norms, int count, float threshold,
               int8_t* __restrict flags) {
    int found = 0;
    for (int i = 0; i < count; ++i) flags[i] = values[i] != 0;
    if (norms)
        for (int i = 0; i < count; ++i) flags[i] &= std::abs(values[i]) * norms[i] >= threshold;
    for (int i = 0; i < count; ++i) found += flags[i];
    return found;
}

class WeightedSum {
public:
    WeightedSum(Cpu& cpu, const Rows& rows, const float* bias, int tokens, bool add, float* out)
        : cpu_(cpu),
          kernels_(cpu.kernels),
          rows_(rows),
          bias_(bias),
          tokens_(tokens),
          add_(add),
          out_(out),
          threads_(cpu.pool.threads()),
          nibbles_(rows.nibbles()),
          group_count_(ceil_div(rows.count, kGroup)),
          wide_groups_(ceil_div(rows.wide, kGroup)),
          plane_count_(group_count_ + wide_groups_),
          // An odd number of cache lines, so that tokens do not compete for the same sets.
          stride_(size_t(group_count_) * kGroup + 16),
          blocks_(column_blocks(rows)),
          inputs_(cpu.inputs.get((nibbles_ ? threads_ : tokens) * stride_)),
          groups_(cpu.groups.get(size_t(tokens) * plane_count_)),
          scalings_(cpu.scalings.get(tokens)) {}

    // Turns inputs into multipliers: floats in inputs_, or for rows of nibbles, groups_. Returns
    // how many stored rows they need.
    int64_t select(const Selector* selector, const float* x) {
        const int count = rows_.count, peaks_stride = round_up(group_count_, 16);
        float* peaks = cpu_.partial.get(size_t(threads_) * peaks_stride);
        int8_t* flags = cpu_.flags.get(threads_ * stride_);
        std::atomic<int64_t> all_used{0};
        cpu_.pool.run(tokens_, [&](int t, int thread) {
            const float* input = x + size_t(t) * count;
            float* values = inputs_ + (nibbles_ ? thread : t) * stride_;
            if (!selector) std::copy_n(input, count, values);
            const bool sparse = selector && apply(*selector, selector->sparse[t], input, values);
            int used = count_nonzero(values, count);
            if (nibbles_) {
                const float fine = sparse ? selector->fine : 0;
                int8_t* large = flags + thread * stride_;
                used += flag_large(values, fine > 0 ? selector->norms : nullptr, rows_.wide, fine,
                                   large);
                std::fill(large + rows_.wide, large + wide_groups_ * kGroup, 0);
                std::fill(values + count, values + group_count_ * kGroup, 0.0f);
                Group* groups = groups_of(t);
                scalings_[t] = quantize(kernels_, values, rows_.scales, count, wide_groups_,
                                        peaks + thread * peaks_stride, groups);
                thin(groups, large, wide_groups_, groups + group_count_, scalings_[t]);
            }
            const int scale_rows = rows_.format == Format::q4_0_t ? 4 * group_count_ : 0;
            all_used += used;
            cpu_.bytes_read += (used + scale_rows) * int64_t(rows_.row_bytes);
        });
        return all_used;
    }

    void axpy() { nibbles_ ? nibble_axpy() : float_axpy(); }

    void matmul() {
        const int block_count = int(blocks_.size());
        // Enough tasks to share out evenly, each with enough tokens to repay unpacking its panel.
        const int wanted = std::min(ceil_div(4 * threads_, block_count), ceil_div(tokens_, 24));
        const int parts = std::max(wanted, ceil_div(tokens_, kPanelTokens));
        const int step = round_up(ceil_div(tokens_, parts), 6), steps = ceil_div(tokens_, step);
        const size_t panel = size_t(step) * kBlock;
        std::vector<Plane> planes;
        for (int p = 0; nibbles_ && p < plane_count_; ++p) planes.push_back(plane_of(rows_, p));
        int32_t* all_sums = cpu_.sums.get(nibbles_ ? threads_ * panel : 0);
        float* all_floats = cpu_.partial.get(nibbles_ ? 0 : threads_ * panel);
        cpu_.pool.run(block_count * steps, [&](int task, int thread) {
            const Range block = blocks_[task / steps];
            const int first = task % steps * step, tokens = std::min(step, tokens_ - first);
            if (nibbles_) {
                int32_t* sums = all_sums + thread * panel;
                std::fill_n(sums, tokens * block.size, 0);
                kernels_.nibbles.matmul(planes.data(), int(planes.size()), rows_.row_bytes,
                                        block.first / 2, block.size, groups_of(first), plane_count_,
                                        tokens, rows_.inverse_top(), sums);
                for (int t = 0; t < tokens; ++t) finish(first + t, block, sums + t * block.size);
            } else {
                float* sums = all_floats + thread * panel;
                rows_.floats(kernels_).matmul(column(block.first), rows_.row_bytes, rows_.count,
                                              block.size, inputs_ + first * stride_, stride_,
                                              tokens, sums);
                for (int t = 0; t < tokens; ++t) write(first + t, block, sums + t * block.size);
            }
        });
    }

private:
    // Centres one token's inputs and zeroes the small ones. Returns whether thresholds applied.
    bool apply(const Selector& selector, bool sparse, const float* input, float* values) const {
        for (int r = 0; tokens_ == 1 && r < rows_.count;
             r += 16) {  // none of these is in the cache
            fetch(input + r, 1), fetch(selector.order + r, 1), fetch(selector.centre + r, 1),
                fetch(selector.norms + r, 1);
            if (rows_.scales) fetch(rows_.scales + r, 1);
        }
        const auto select = [&](float threshold) {
            return kernels_.select(input, selector.order, selector.centre, selector.norms,
                                   rows_.count, threshold, values);
        };
        int skipped = select(sparse ? selector.threshold : 0);
        if (skipped > double(selector.limit) * rows_.count) skipped = select(0), sparse = false;
        cpu_.weights_skipped += int64_t(skipped) * rows_.length;
        return sparse;
    }

    // A group for each plane, in the planes' order.
    Group* groups_of(int token) const { return groups_ + size_t(token) * plane_count_; }
    const uint8_t* column(int c) const { return rows_.data + rows_.row_bytes * c / rows_.padded; }

    // Threads share out columns, since float sums depend on their order.
    void float_axpy() {
        const int step = std::min(kTile, round_up(ceil_div(rows_.padded, threads_), 32));
        float* all_sums = cpu_.partial.get(size_t(threads_) * tokens_ * step);
        const int shared = std::max(4, kSharedBytes / int(rows_.row_bytes * step / rows_.padded));
        const int chunk = tokens_ == 1 ? rows_.count : shared;
        cpu_.pool.run(ceil_div(rows_.padded, step), [&](int task, int thread) {
            const Range range = {task * step, std::min(step, rows_.padded - task * step)};
            float* sums = all_sums + size_t(thread) * tokens_ * step;
            std::fill_n(sums, size_t(tokens_) * step, 0.0f);
            for (int r = 0; r < rows_.count; r += chunk)
                for (int t = 0; t < tokens_; ++t)
                    rows_.floats(kernels_).axpy(column(range.first) + r * rows_.row_bytes,
                                                rows_.row_bytes, std::min(chunk, rows_.count - r),
                                                range.size, inputs_ + t * stride_ + r,
                                                sums + size_t(t) * step);
            for (int t = 0; t < tokens_; ++t) write(t, range, sums + size_t(t) * step);
        });
    }

    // Threads share out rows, for long reads, and each keeps sums of its own.
    void nibble_axpy() {
        // Tasks shrink towards the end, so that threads finish together. In a batch a task's rows
        // must stay in the cache from one token to the next.
        const int most = tokens_ == 1 ? kRunPlanes : std::clamp(8192 / rows_.padded, 1, 16);
        std::vector<Range> runs;
        for (int p = 0; p < plane_count_; p += runs.back().size)
            runs.push_back({p, std::clamp((plane_count_ - p) / (2 * threads_), 1, most)});
        const size_t per_thread = size_t(tokens_) * rows_.padded;
        int32_t* all_sums = cpu_.sums.get(threads_ * per_thread);
        struct alignas(64) Flag {
            bool set = false;
        };
        std::vector<Flag> took_part(threads_);
        cpu_.pool.run(int(runs.size()), [&](int task, int thread) {
            int32_t* sums = all_sums + thread * per_thread;
            if (!took_part[thread].set)
                took_part[thread].set = true, std::fill_n(sums, per_thread, 0);
            for (int t = 0; t < tokens_; ++t)
                sweep(runs[task], groups_of(t), sums + size_t(t) * rows_.padded);
        });

        std::vector<const int32_t*> parts;
        for (int thread = 0; thread < threads_; ++thread)
            if (took_part[thread].set) parts.push_back(all_sums + thread * per_thread);
        add_parts(parts);
    }

    // Adds a run of planes to one token's sums.
    void sweep(Range run, const Group* groups, int32_t* sums) const {
        const int padded = rows_.padded;
        const int tile = round_up(ceil_div(padded, ceil_div(padded, kTile)), 64);
        Pass passes[kRunPlanes * kGroup / 4 + 1], *end = passes;
        fetch(groups + run.first, run.size);
        for (int p = run.first; p < run.first + run.size; ++p)
            end = list_passes(plane_of(rows_, p), groups[p], rows_.row_bytes, end);
        for (int c = 0; end != passes && c < padded; c += tile) {
            const bool more = c + tile < padded;  // then prefetch the start of the next tile
            *end = more ? passes[0] : end[-1];
            for (auto& row : end->rows) row += more ? tile / 2 : 0;
            kernels_.nibbles.axpy(passes, int(end - passes), c / 2, std::min(tile, padded - c),
                                  rows_.inverse_top(), sums + c);
        }
    }

    // Adds up the threads' sums, each (tokens, padded), and finishes them.
    void add_parts(const std::vector<const int32_t*>& parts) {
        const int block_count = int(blocks_.size()), all = tokens_ * block_count;
        const int step = std::max(ceil_div(all, 2 * threads_), ceil_div(8, int(parts.size())));
        const auto place = [&](int i) {
            return size_t(i / block_count) * rows_.padded + blocks_[i % block_count].first;
        };
        cpu_.pool.run(ceil_div(all, step), [&](int task, int) {
            const int end = std::min((task + 1) * step, all);
            for (int i = task * step; i < end; ++i) {
                if (i + 1 < end) {
                    const Range next = blocks_[(i + 1) % block_count];
                    for (const int32_t* part : parts) fetch(part + place(i + 1), next.size);
                    if (rows_.format == Format::rotated)
                        fetch(rows_.columns + next.first, next.size);
                    if (bias_) fetch(bias_ + next.first, next.size);
                }
                const Range block = blocks_[i % block_count];
                alignas(64) int32_t sums[kBlock] = {};
                for (const int32_t* part : parts) {
                    part += place(i);
                    for (int c = 0; c < block.size; ++c) sums[c] += part[c];
                }
                finish(i / block_count, block, sums);
            }
        });
    }

    // From integer sums to outputs.
    void finish(int token, Range block, const int32_t* sums) const {
        alignas(64) float values[kBlock];
        const float half = 0.5f * float(scalings_[token].total), unit = scalings_[token].unit;
        kernels_.nibbles.to_floats(sums, block.size, values);
        if (rows_.format == Format::rotated) {
            const float* columns = rows_.columns + block.first;
            for (int c = 0; c < block.size; ++c) values[c] += half;
            kernels_.hadamard(values, block.size);
            for (int c = 0; c < block.size; ++c) values[c] = values[c] * unit * columns[c];
        } else {
            for (int c = 0; c < block.size; ++c) values[c] = values[c] * unit * rows_.top;
        }
        write(token, block, values);
    }

    void write(int token, Range range, float* values) const {
        const int size = std::min(range.size, rows_.length - range.first);
        float* out = out_ + size_t(token) * rows_.length + range.first;
        if (bias_)
            for (int c = 0; c < size; ++c) values[c] += bias_[range.first + c];
        if (add_)
            for (int c = 0; c < size; ++c) out[c] += values[c];
        else
            std::copy_n(values, size, out);
    }

    Cpu& cpu_;
    const Kernels& kernels_;
    const Rows& rows_;
    const float* const bias_;
    const int tokens_;
    const bool add_;
    float* const out_;
    const int threads_;
    const bool nibbles_;
    const int group_count_, wide_groups_, plane_count_;
    const size_t stride_;
    const std::vector<Range> blocks_;
    float* const inputs_;
    Group* const groups_;
    Scaling* const scalings_;
};

}  // namespace

void weighted_sum(Cpu& cpu, const Rows& rows, const Selector* selector, const float* bias,
                  const float* x, int tokens, Method method, bool add, float* out) {
    if (tokens == 0) return;
    WeightedSum sum(cpu, rows, bias, tokens, add, out);
    const int64_t used = sum.select(selector, x);
    const double cost = (rows.nibbles() ? kNibbleCost : kFloatCost) * double(used);
    const bool few =
        tokens <= kMostAxpyTokens && cost < (tokens + kUnpackCost) * (rows.count + rows.wide);
    if (method == Method::sparse || (method == Method::automatic && few))
        sum.axpy();
    else
        sum.matmul();
}

}  // namespace hotcold
