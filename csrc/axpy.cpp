// A weighted sum of rows: `axpy` streams the selected rows for a few tokens, `matmul` works
// through panels of all rows for many.
#include <algorithm>

#include "selection.h"
#include "trellis_planes.h"

namespace hotcold {
namespace {

constexpr int kSharedBytes = 128 << 10;  // of rows that stay in the cache between tokens
constexpr int kPanelTokens = 132;        // whose sums for one block fit the L2 cache

// Tasks shrink towards the end, so that threads finish together. Until then they take whole spans.
int next_task_size(int left, int threads, int most) {
    const int size = std::clamp(threads == 1 ? left : left / (2 * threads), 1, most);
    return size > kSpan ? size - size % kSpan : size;
}

class WeightedSum {
public:
    WeightedSum(Cpu& cpu, const Rows& rows, Selection& selection, const float* bias, bool add,
                float* out)
        : cpu_(cpu),
          kernels_(cpu.kernels),
          rows_(rows),
          selection_(selection),
          bias_(bias),
          tokens_(selection.reads().tokens),
          add_(add),
          out_(out),
          threads_(cpu.pool.threads()),
          blocks_(column_blocks(rows)) {}

    void matmul() {
        const Timed timed(cpu_, Stage::products);
        const int block_count = int(blocks_.size());
        // Enough tasks to share out evenly, each with enough tokens to repay unpacking its panel.
        const int wanted = std::min(ceil_div(4 * threads_, block_count), ceil_div(tokens_, 24));
        const int parts = std::max(wanted, ceil_div(tokens_, kPanelTokens));
        const int step = round_up(ceil_div(tokens_, parts), 6), steps = ceil_div(tokens_, step);
        const size_t panel = size_t(step) * kBlock;
        const auto each_panel = [&](const auto& multiply) {
            cpu_.pool.run(block_count * steps, [&](int task, int thread) {
                const int first = task % steps * step;
                multiply(blocks_[task / steps], Range{first, std::min(step, tokens_ - first)},
                         thread);
            });
        };
        if (rows_.nibbles()) {
            selection_.round({0, rows_.groups()});
            const std::vector<Plane> joined = list_planes(rows_, true),
                                     split = list_planes(rows_, false);
            int32_t* sums = cpu_.sums.get(threads_ * panel);
            each_panel([&](Range block, Range tokens, int thread) {
                nibble_panel(joined, split, block, tokens, sums + thread * panel);
            });
        } else {
            float* sums = cpu_.partial.get(threads_ * panel);
            each_panel([&](Range block, Range tokens, int thread) {
                float_panel(block, tokens, sums + thread * panel);
            });
        }
    }

    // Threads share out columns, since float sums depend on their order.
    void float_axpy() {
        const Timed timed(cpu_, Stage::products);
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
                                                range.size, selection_.values(t) + r,
                                                sums + size_t(t) * step);
            for (int t = 0; t < tokens_; ++t) write(t, range, sums + size_t(t) * step);
        });
    }

    // Threads share out rows, for long reads, and each keeps sums of its own. `sharing` tokens at a
    // time decode trellis rows together.
    void nibble_axpy(int sharing) {
        // In a batch, a task's rows must stay in the cache from one token to the next.
        const bool once = tokens_ == 1 || (tokens_ <= sharing && rows_.even <= rows_.count / 8);
        const int most = once ? kMostSweptGroups : std::clamp(8192 / rows_.padded, 1, 16);
        std::vector<Range> runs;
        runs.reserve(rows_.groups());
        for (int g = 0; g < rows_.groups(); g = runs.back().end())
            runs.push_back({g, next_task_size(rows_.groups() - g, threads_, most)});
        const size_t size = size_t(tokens_) * rows_.padded;
        Parts parts = {cpu_.sums.get(threads_ * size), size, std::vector<char>(threads_)};
        constexpr size_t kRoom = kSharing * kTile;
        int16_t* narrow = cpu_.narrow_sums.get(threads_ * kRoom);
        {
            const Timed timed(cpu_, Stage::products);
            cpu_.pool.run(int(runs.size()), [&](int task, int thread) {
                int32_t* sums = parts.sums + thread * size;
                if (!parts.used[thread]) parts.used[thread] = true, std::fill_n(sums, size, 0);
                sweep_run(runs[task], sharing, narrow + thread * kRoom, sums);
            });
        }
        add_up(parts);
    }

private:
    // Each thread's own sums, (tokens, padded), if it took part.
    struct Parts {
        int32_t* sums;
        size_t size;
        std::vector<char> used;
    };

    void sweep_run(Range run, int sharing, int16_t* room, int32_t* sums) const {
        selection_.round(run);
        const auto sums_of = [&](int token) { return sums + size_t(token) * rows_.padded; };
        for (int t = 0; t < tokens_ && run.first < rows_.even_groups(); ++t)
            sweep(kernels_, rows_, run, selection_.groups(t), sums_of(t));
        for (int t = 0; t < tokens_ && run.end() > rows_.even_groups(); t += sharing)
            sweep_trellis(kernels_, rows_, run, selection_.groups(t), selection_.group_stride(),
                          std::min(sharing, tokens_ - t), room, sums_of(t));
    }

    void add_up(const Parts& parts) {
        const Timed timed(cpu_, Stage::adding_up);
        const int block_count = int(blocks_.size()), all = tokens_ * block_count;
        const int step = std::max(ceil_div(all, 2 * threads_), ceil_div(8, threads_));
        // Calls use(sums) with each thread's part in a token's block.
        const auto each_part = [&](int i, const auto& use) {
            const size_t at =
                size_t(i / block_count) * rows_.padded + blocks_[i % block_count].first;
            for (int thread = 0; thread < threads_; ++thread)
                if (parts.used[thread]) use(parts.sums + thread * parts.size + at);
        };
        const auto fetch_block = [&](int i) {
            const Range block = blocks_[i % block_count];
            each_part(i, [&](const int32_t* part) { fetch(part, block.size); });
            if (rows_.format == Format::rotated) fetch(rows_.columns + block.first, block.size);
            if (bias_) fetch(bias_ + block.first, block.size);
        };
        cpu_.pool.run(ceil_div(all, step), [&](int task, int) {
            const int end = std::min((task + 1) * step, all);
            fetch_block(task * step);
            for (int i = task * step; i < end; ++i) {
                if (i + 1 < end) fetch_block(i + 1);
                const Range block = blocks_[i % block_count];
                alignas(64) int32_t sums[kBlock] = {};
                each_part(i, [&](const int32_t* part) {
                    for (int c = 0; c < block.size; ++c) sums[c] += part[c];
                });
                finish(i / block_count, block, sums);
            }
        });
    }

    void nibble_panel(const std::vector<Plane>& joined, const std::vector<Plane>& split,
                      Range block, Range tokens, int32_t* sums) const {
        const auto sums_of = [&](int t) { return sums + (t - tokens.first) * block.size; };
        std::fill_n(sums, tokens.size * block.size, 0);
        for (int t = tokens.first, end = t; t < tokens.end(); t = end) {  // neighbours of one kind
            while (end < tokens.end() && selection_.coarse(end) == selection_.coarse(t)) ++end;
            const std::vector<Plane>& planes = selection_.coarse(t) ? split : joined;
            rows_.integers(kernels_).matmul(planes.data(), int(planes.size()), rows_.row_bytes,
                                            block.first / 2, block.size, selection_.groups(t),
                                            selection_.group_stride(), end - t, rows_.inverse_top(),
                                            sums_of(t));
        }
        for (int t = tokens.first; t < tokens.end(); ++t) finish(t, block, sums_of(t));
    }

    void float_panel(Range block, Range tokens, float* sums) const {
        rows_.floats(kernels_).matmul(column(block.first), rows_.row_bytes, rows_.count, block.size,
                                      selection_.values(tokens.first), selection_.value_stride(),
                                      tokens.size, sums);
        for (int t = 0; t < tokens.size; ++t) write(tokens.first + t, block, sums + t * block.size);
    }

    const uint8_t* column(int c) const { return rows_.data + rows_.row_bytes * c / rows_.padded; }

    // From integer sums to outputs.
    void finish(int token, Range block, const int32_t* sums) const {
        alignas(64) float values[kBlock];
        finish_block(kernels_, rows_, selection_.scaling(token), block, sums, values);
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
    Selection& selection_;
    const float* const bias_;
    const int tokens_;
    const bool add_;
    float* const out_;
    const int threads_;
    const std::vector<Range> blocks_;
};

}  // namespace

void weighted_sum(Cpu& cpu, const Rows& rows, const Selector* selector, const float* bias,
                  const float* x, int tokens, Method method, bool add, float* out) {
    if (tokens == 0) return;
    Selection selection(cpu, rows, selector, x, tokens);
    WeightedSum sum(cpu, rows, selection, bias, add, out);
    method = choose_for_sum(rows, selection.reads(), method);
    if (method == Method::dense)
        sum.matmul();
    else if (rows.nibbles())
        sum.nibble_axpy(method == Method::shared ? kSharing : 1);
    else
        sum.float_axpy();
}

}  // namespace hotcold
