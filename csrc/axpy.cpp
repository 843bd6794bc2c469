// A weighted sum of rows: `axpy` streams the selected rows for a few tokens, `matmul` works
// through panels of all rows for many.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "planes.h"

namespace hotcold {
namespace {

// Costs in units of one row times one token in matmul, measured with AVX2.
constexpr double kUnpackCost = 10, kNibbleCost = 2.3, kFloatCost = 4;
constexpr int kMostAxpyTokens = 32;      // whose sums stay in the cache
constexpr int kSharedBytes = 128 << 10;  // of rows that stay in the cache between tokens
constexpr int kPanelTokens = 132;        // whose sums for one block fit the L2 cache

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
          group_count_(rows.groups()),
          plane_count_(group_count_ + rows.refined_groups()),
          // An odd number of cache lines, so that tokens do not compete for the same sets.
          stride_(size_t(group_count_) * kGroup + 16),
          blocks_(column_blocks(rows)),
          inputs_(cpu.inputs.get((nibbles_ ? threads_ : tokens) * stride_)),
          groups_(cpu.groups.get(size_t(tokens) * plane_count_)),
          scalings_(cpu.scalings.get(tokens)),
          coarse_(tokens) {}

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
            const int scale_rows = rows_.format == Format::q4_0_t ? 4 * group_count_ : 0;
            int64_t bytes = (used + scale_rows) * int64_t(rows_.row_bytes);
            if (nibbles_) {
                const float fine = sparse ? selector->fine : 0;
                int8_t* large = flags + thread * stride_;
                int first = 0;
                for (const int size : {rows_.wide, rows_.six, rows_.five}) {
                    const float* norms = fine > 0 ? selector->norms + first : nullptr;
                    const int found = flag_large(values + first, norms, size, fine, large + first);
                    used += found, bytes += found * int64_t(rows_.low_bytes(first));
                    first += size;
                }
                coarse_[t] = fine > 0 && rows_.refined() > rows_.wide;
                std::fill(large + first, large + rows_.refined_groups() * kGroup, 0);
                std::fill(values + count, values + group_count_ * kGroup, 0.0f);
                Group* groups = groups_of(t);
                scalings_[t] = quantize(kernels_, values, rows_.scales, count, rows_,
                                        peaks + thread * peaks_stride, groups);
                keep_low_bits(rows_, groups, large, groups + group_count_, scalings_[t]);
            }
            all_used += used;
            cpu_.bytes_read += bytes;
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
        std::vector<Plane> joined, split;
        if (nibbles_) joined = list_planes(rows_, true), split = list_planes(rows_, false);
        int32_t* all_sums = cpu_.sums.get(nibbles_ ? threads_ * panel : 0);
        float* all_floats = cpu_.partial.get(nibbles_ ? 0 : threads_ * panel);
        cpu_.pool.run(block_count * steps, [&](int task, int thread) {
            const Range block = blocks_[task / steps];
            const int first = task % steps * step, tokens = std::min(step, tokens_ - first);
            if (nibbles_) {
                int32_t* sums = all_sums + thread * panel;
                std::fill_n(sums, tokens * block.size, 0);
                for (int t = 0, end = 0; t < tokens; t = end) {  // neighbours of one kind
                    while (end < tokens && coarse_[first + end] == coarse_[first + t]) ++end;
                    const std::vector<Plane>& planes = coarse_[first + t] ? split : joined;
                    kernels_.nibbles.matmul(planes.data(), int(planes.size()), rows_.row_bytes,
                                            block.first / 2, block.size, groups_of(first + t),
                                            plane_count_, end - t, rows_.inverse_top(),
                                            sums + t * block.size);
                }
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
        const int most = tokens_ == 1 ? kMostSweptGroups : std::clamp(8192 / rows_.padded, 1, 16);
        std::vector<Range> runs;
        for (int g = 0; g < group_count_; g += runs.back().size)
            runs.push_back({g, std::clamp((group_count_ - g) / (2 * threads_), 1, most)});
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
            for (int t = 0; t < tokens_; ++t) {
                fetch(groups_of(t) + runs[task].first, runs[task].size);
                sweep(kernels_, rows_, runs[task], groups_of(t), sums + size_t(t) * rows_.padded);
            }
        });

        std::vector<const int32_t*> parts;
        for (int thread = 0; thread < threads_; ++thread)
            if (took_part[thread].set) parts.push_back(all_sums + thread * per_thread);
        add_parts(parts);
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
        finish_block(kernels_, rows_, scalings_[token], block, sums, values);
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
    const int group_count_, plane_count_;
    const size_t stride_;
    const std::vector<Range> blocks_;
    float* const inputs_;
    Group* const groups_;
    Scaling* const scalings_;
    std::vector<char> coarse_;  // for each token, whether it leaves any thin bits unread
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
