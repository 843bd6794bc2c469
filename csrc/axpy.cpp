// A weighted sum of rows: `axpy` streams the selected rows for a few tokens, `matmul` works
// through panels of all rows for many.
#include <algorithm>
#include <cstring>

#include "operators.h"

namespace hotcold {
namespace {

constexpr int kMostAxpyTokens = 4;
constexpr int kPanelTokens = 132;  // whose sums for one block fit the L2 cache
constexpr int kRunPlanes = 16;     // the most in one task of axpy

struct Range {
    int first, size;
};

std::vector<Range> column_blocks(const Rows& rows) {
    std::vector<Range> blocks;
    for (int c = 0; c < rows.padded; c += blocks.back().size) {
        const int left = rows.padded - c;
        blocks.push_back(
            {c, rows.format == Format::rotated ? block_size(left) : std::min(left, kBlock)});
    }
    return blocks;
}

std::vector<Plane> planes_of(const Rows& rows) {
    std::vector<Plane> planes;
    planes.reserve(ceil_div(rows.count, kGroup) + ceil_div(rows.wide, kGroup));
    for (int r = 0; r < rows.count; r += kGroup)
        planes.push_back(
            {rows.row(r), std::min(kGroup, rows.count - r), r / kGroup, r < rows.wide ? 16 : 1});
    for (int r = 0; r < rows.wide; r += kGroup)
        planes.push_back(
            {rows.row(rows.count + r), std::min(kGroup, rows.wide - r), r / kGroup, 1});
    return planes;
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
        pass->scale = p + 1 < passes ? 0 : int16_t(group.scale * plane.weight);
    }
    return pass;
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
          rotated_(rows.format == Format::rotated),
          group_count_(ceil_div(rows.count, kGroup)),
          // An odd number of cache lines, so that tokens do not compete for the same sets.
          stride_(size_t(group_count_) * kGroup + 16),
          blocks_(column_blocks(rows)),
          inputs_(cpu.inputs.get((rotated_ ? threads_ : tokens) * stride_)),
          groups_(cpu.groups.get(size_t(tokens) * group_count_)),
          scalings_(cpu.scalings.get(tokens)) {}

    // Turns inputs into multipliers: floats in inputs_, or for rotated rows, groups_.
    void select(const Selector* selector, const float* x) {
        const int count = rows_.count, peaks_stride = round_up(group_count_, 16);
        float* peaks = cpu_.partial.get(size_t(threads_) * peaks_stride);
        cpu_.pool.run(tokens_, [&](int t, int thread) {
            const float* input = x + size_t(t) * count;
            float* values = inputs_ + (rotated_ ? thread : t) * stride_;
            if (selector) {
                const auto select = [&](float threshold) {
                    return kernels_.select(input, selector->order, selector->centre,
                                           selector->norms, count, threshold, values);
                };
                int skipped = select(selector->sparse[t] ? selector->threshold : 0);
                if (skipped > double(selector->limit) * count) skipped = select(0);
                cpu_.weights_skipped += int64_t(skipped) * rows_.length;
            } else {
                std::copy_n(input, count, values);
            }
            int64_t read = count + rows_.wide;
            read -= std::count(values, values + count, 0.0f) +
                    std::count(values, values + rows_.wide, 0.0f);
            cpu_.bytes_read += read * rows_.row_bytes;
            if (!rotated_) return;
            std::fill(values + count, values + group_count_ * kGroup, 0.0f);
            scalings_[t] =
                quantize(kernels_, values, rows_.scales, count, ceil_div(rows_.wide, kGroup),
                         peaks + thread * peaks_stride, groups_of(t));
        });
    }

    void axpy() { rotated_ ? nibble_axpy() : float_axpy(); }

    void matmul() {
        const int block_count = int(blocks_.size());
        // Enough tasks to share out evenly, each with enough tokens to repay unpacking its panel.
        const int wanted = std::min(ceil_div(4 * threads_, block_count), ceil_div(tokens_, 24));
        const int parts = std::max(wanted, ceil_div(tokens_, kPanelTokens));
        const int step = round_up(ceil_div(tokens_, parts), 6), steps = ceil_div(tokens_, step);
        const size_t panel = size_t(step) * kBlock;
        const auto planes = rotated_ ? planes_of(rows_) : std::vector<Plane>();
        int32_t* all_sums = cpu_.sums.get(rotated_ ? threads_ * panel : 0);
        float* all_floats = cpu_.partial.get(rotated_ ? 0 : threads_ * panel);
        cpu_.pool.run(block_count * steps, [&](int task, int thread) {
            const Range block = blocks_[task / steps];
            const int first = task % steps * step, tokens = std::min(step, tokens_ - first);
            if (rotated_) {
                int32_t* sums = all_sums + thread * panel;
                std::fill_n(sums, tokens * block.size, 0);
                kernels_.nibbles.matmul(planes.data(), int(planes.size()), rows_.row_bytes,
                                        block.first / 2, block.size, groups_of(first), group_count_,
                                        tokens, sums);
                for (int t = 0; t < tokens; ++t) unrotate(first + t, block, sums + t * block.size);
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
    Group* groups_of(int token) const { return groups_ + size_t(token) * group_count_; }
    const uint8_t* column(int c) const { return rows_.data + rows_.row_bytes * c / rows_.padded; }

    // Threads share out columns, since float sums depend on their order.
    void float_axpy() {
        const int step = std::min(kTile, round_up(ceil_div(rows_.padded, threads_), 32));
        cpu_.pool.run(ceil_div(rows_.padded, step), [&](int task, int) {
            const Range range = {task * step, std::min(step, rows_.padded - task * step)};
            alignas(64) float sums[kTile];
            for (int t = 0; t < tokens_; ++t) {
                rows_.floats(kernels_).axpy(column(range.first), rows_.row_bytes, rows_.count,
                                            range.size, inputs_ + t * stride_, sums);
                write(t, range, sums);
            }
        });
    }

    // Threads share out rows, for long reads, and each keeps sums of its own.
    void nibble_axpy() {
        const auto planes = planes_of(rows_);
        const int plane_count = int(planes.size()), padded = rows_.padded;
        // Tasks shrink towards the end, so that threads finish together. In a batch a task's rows
        // must stay in the cache from one token to the next.
        const int most = tokens_ == 1 ? kRunPlanes : std::clamp(8192 / padded, 1, kRunPlanes);
        std::vector<Range> runs;
        for (int p = 0; p < plane_count; p += runs.back().size)
            runs.push_back({p, std::clamp((plane_count - p) / (2 * threads_), 1, most)});
        const size_t per_thread = size_t(tokens_) * padded;
        int32_t* all_sums = cpu_.sums.get(threads_ * per_thread);
        std::vector<char> took_part(threads_);
        const int tile = round_up(ceil_div(padded, ceil_div(padded, kTile)), 64);

        cpu_.pool.run(int(runs.size()), [&](int task, int thread) {
            int32_t* sums = all_sums + thread * per_thread;
            if (!took_part[thread]) took_part[thread] = true, std::fill_n(sums, per_thread, 0);
            for (int t = 0; t < tokens_; ++t, sums += padded) {
                Pass passes[kRunPlanes * kGroup / 4 + 1], *end = passes;
                for (int p = runs[task].first; p < runs[task].first + runs[task].size; ++p)
                    end =
                        list_passes(planes[p], groups_of(t)[planes[p].group], rows_.row_bytes, end);
                for (int c = 0; end != passes && c < padded; c += tile) {
                    const bool more =
                        c + tile < padded;  // then prefetch the start of the next tile
                    *end = more ? passes[0] : end[-1];
                    for (auto& row : end->rows) row += more ? tile / 2 : 0;
                    kernels_.nibbles.axpy(passes, int(end - passes), c / 2,
                                          std::min(tile, padded - c), sums + c);
                }
            }
        });

        const int block_count = int(blocks_.size()), step = 8;
        cpu_.pool.run(ceil_div(tokens_ * block_count, step), [&](int task, int) {
            for (int i = task * step; i < std::min((task + 1) * step, tokens_ * block_count); ++i) {
                const int token = i / block_count;
                const Range block = blocks_[i % block_count];
                alignas(64) int32_t sums[kBlock] = {};
                for (int thread = 0; thread < threads_; ++thread) {
                    if (!took_part[thread]) continue;
                    const int32_t* part =
                        all_sums + thread * per_thread + size_t(token) * padded + block.first;
                    for (int c = 0; c < block.size; ++c) sums[c] += part[c];
                }
                unrotate(token, block, sums);
            }
        });
    }

    void unrotate(int token, Range block, const int32_t* sums) const {
        alignas(64) float values[kBlock];
        const float half = 0.5f * float(scalings_[token].total), unit = scalings_[token].unit;
        const float* columns = rows_.columns + block.first;
        kernels_.nibbles.to_floats(sums, block.size, values);
        for (int c = 0; c < block.size; ++c) values[c] += half;
        kernels_.hadamard(values, block.size);
        for (int c = 0; c < block.size; ++c) values[c] = values[c] * unit * columns[c];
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
    const bool rotated_;
    const int group_count_;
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
    sum.select(selector, x);
    if (method == Method::axpy || (method == Method::automatic && tokens <= kMostAxpyTokens))
        sum.axpy();
    else
        sum.matmul();
}

}  // namespace hotcold
