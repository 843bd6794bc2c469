// A weighted sum of rows: `axpy` streams the selected rows for a few tokens, `matmul` works
// through panels of all rows for many.
#include <algorithm>
#include <optional>

#include "plane_product.h"
#include "selection.h"
#include "trellis_planes.h"

namespace hotcold {
namespace {

constexpr int kSharedBytes = 128 << 10;  // of rows that stay in the cache between tokens
constexpr int kPanelTokens = 132;        // whose sums for one block fit the L2 cache
constexpr int kPanelSums = 128;  // blocks of sums in a wider panel, which leave room for rows
constexpr int kPanelBlocks = 8;  // in the widest panel: longer runs of a row read no faster

// Threads take rows of a panel only while sums of their own cost little: for a few tokens, with so
// many rows for each thread, and up to so many sums in all.
constexpr int kFewTokens = 32, kLeastRows = 256;
constexpr size_t kMostOwnSums = 4 << 20;

// Between two tokens' sums, so that they do not compete for the same sets of the cache.
constexpr int kGap = 16;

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
          blocks_(column_blocks(rows)),
          part_stride_(rows.padded + kGap) {}

    void float_matmul() {
        const int step = tokens_a_task(int(blocks_.size()));
        float* all_sums = cpu_.partial.get(size_t(threads_) * step * kBlock);
        each_panel(kBlock, step, [&](Range block, Range tokens, int thread) {
            float* sums = all_sums + size_t(thread) * step * kBlock;
            rows_.floats(kernels_).matmul(column(block.first), rows_.row_bytes, rows_.count,
                                          block.size, selection_.values(tokens.first),
                                          selection_.value_stride(), tokens.size, sums);
            for (int t = 0; t < tokens.size; ++t)
                write(tokens.first + t, block, sums + t * block.size);
        });
    }

    // Wide panels read fastest. Where they are too few to share out, threads take rows of them.
    void nibble_matmul() {
        selection_.round({0, rows_.groups()});
        joined_.emplace(kernels_, rows_, true);
        if (selection_.reads().coarse_tokens) split_.emplace(kernels_, rows_, false);
        const int blocks = ceil_div(rows_.padded, kBlock), step = tokens_a_task(blocks);
        const int widest = std::clamp(kPanelSums / step, 1, kPanelBlocks);
        const int panels = ceil_div(blocks, widest);
        const int wanted = threads_ == 1 ? 1 : ceil_div(4 * threads_, ceil_div(tokens_, step));
        const bool affordable = tokens_ <= kFewTokens && rows_.count >= kLeastRows * threads_ &&
                                threads_ * tokens_ * part_stride_ <= kMostOwnSums;
        if (panels >= wanted || !affordable)
            matmul_by_columns(std::clamp(blocks / wanted, 1, ceil_div(blocks, panels)) * kBlock,
                              step);
        else
            matmul_by_rows(ceil_div(blocks, panels) * kBlock);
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

    // `sharing` tokens at a time decode trellis rows together.
    void nibble_axpy(int sharing) {
        // In a batch, a task's rows must stay in the cache from one token to the next.
        const bool once = tokens_ == 1 || (tokens_ <= sharing && rows_.even <= rows_.count / 8);
        const int most = once ? kMostSweptGroups : std::clamp(8192 / rows_.padded, 1, 16);
        constexpr size_t kRoom = kSweeping * kTile;
        int16_t* narrow = cpu_.narrow_sums.get(threads_ * kRoom);
        each_run(most, [&](Range run, int thread, int32_t* sums) {
            sweep_run(run, sharing, narrow + thread * kRoom, sums);
        });
    }

private:
    // Each thread's own sums, (tokens, part_stride_), if it took part.
    struct Parts {
        int32_t* sums;
        size_t size;
        std::vector<char> used;
    };

    // Enough tasks to share out evenly, each with enough tokens to repay unpacking its panel.
    int tokens_a_task(int blocks) const {
        const int tasks = threads_ == 1 ? 1 : ceil_div(4 * threads_, blocks);
        const int wanted = std::min(tasks, ceil_div(tokens_, 24));
        return round_up(ceil_div(tokens_, std::max(wanted, ceil_div(tokens_, kPanelTokens))), 6);
    }

    // Calls multiply(columns, tokens, thread) for panels of `width` columns and `step` tokens.
    template <class Multiply>
    void each_panel(int width, int step, const Multiply& multiply) {
        const Timed timed(cpu_, Stage::products);
        const int steps = ceil_div(tokens_, step);
        cpu_.pool.run(ceil_div(rows_.padded, width) * steps, [&](int task, int thread) {
            const int first = task / steps * width, token = task % steps * step;
            multiply(Range{first, std::min(width, rows_.padded - first)},
                     Range{token, std::min(step, tokens_ - token)}, thread);
        });
    }

    // Threads share out rows, for long reads, and each keeps sums of its own. Calls
    // add(groups, thread, sums) for runs of at most so many groups, and then sets the outputs.
    template <class Add>
    void each_run(int most, const Add& add) {
        std::vector<Range> runs;
        runs.reserve(rows_.groups());
        for (int g = 0; g < rows_.groups(); g = runs.back().end())
            runs.push_back({g, next_task_size(rows_.groups() - g, threads_, most)});
        const size_t size = tokens_ * part_stride_;
        Parts parts = {cpu_.sums.get(threads_ * size), size, std::vector<char>(threads_)};
        {
            const Timed timed(cpu_, Stage::products);
            cpu_.pool.run(int(runs.size()), [&](int task, int thread) {
                int32_t* sums = parts.sums + thread * size;
                if (!parts.used[thread]) parts.used[thread] = true, std::fill_n(sums, size, 0);
                add(runs[task], thread, sums);
            });
        }
        add_up(parts);
    }

    void sweep_run(Range run, int sharing, int16_t* room, int32_t* sums) const {
        selection_.round(run);
        for (int t = 0; t < tokens_ && run.first < rows_.even_groups(); ++t)
            sweep(kernels_, rows_, run, selection_.groups(t), sums + t * part_stride_);
        for (int t = 0; t < tokens_ && run.end() > rows_.even_groups(); t += sharing)
            sweep_trellis(kernels_, rows_, run, selection_.groups(t), selection_.group_stride(),
                          std::min(sharing, tokens_ - t), room, sums + t * part_stride_,
                          part_stride_);
    }

    void matmul_by_columns(int width, int step) {
        const size_t stride = width + kGap, size = step * stride;
        int32_t* all_sums = cpu_.sums.get(threads_ * size);
        each_panel(width, step, [&](Range columns, Range tokens, int thread) {
            int32_t* sums = all_sums + thread * size;
            std::fill_n(sums, tokens.size * stride, 0);
            multiply({0, rows_.groups()}, columns, tokens, sums, stride);
            for (int t = tokens.first; t < tokens.end(); ++t, sums += stride)
                for (int at = 0, length; at < columns.size; at += length) {
                    length = block_size(columns.size - at);
                    if (t + 1 < tokens.end()) fetch(output(t + 1) + columns.first + at, length);
                    finish(t, {columns.first + at, length}, sums + at);
                }
        });
    }

    void matmul_by_rows(int width) {
        each_run(rows_.groups(), [&](Range run, int, int32_t* sums) {
            for (int first = 0; first < rows_.padded; first += width)
                multiply(run, {first, std::min(width, rows_.padded - first)}, {0, tokens_},
                         sums + first, part_stride_);
        });
    }

    // Adds a run of groups to sums, (tokens, stride), for neighbouring tokens of one kind at a
    // time.
    void multiply(Range run, Range columns, Range tokens, int32_t* sums, size_t stride) const {
        const int coarse_end = std::clamp(rows_.refined_groups(), run.first, run.end());
        const auto add = [&](Range groups, int token, int count, bool joined) {
            (joined ? joined_ : split_)
                ->add(groups, columns,
                      {count, selection_.groups(token), selection_.group_stride(),
                       sums + (token - tokens.first) * stride, stride});
        };
        for (int t = tokens.first, end = t; t < tokens.end(); t = end) {
            while (end < tokens.end() && selection_.coarse(end) == selection_.coarse(t)) ++end;
            if (end - t == tokens.size) return add(run, t, tokens.size, !selection_.coarse(t));
            add({run.first, coarse_end - run.first}, t, end - t, !selection_.coarse(t));
        }
        add({coarse_end, run.end() - coarse_end}, tokens.first, tokens.size, true);
    }

    void add_up(const Parts& parts) {
        const Timed timed(cpu_, Stage::adding_up);
        const int block_count = int(blocks_.size()), all = tokens_ * block_count;
        const int step = std::max(ceil_div(all, 2 * threads_), ceil_div(8, threads_));
        // Calls use(sums) with each thread's part in a token's block.
        const auto each_part = [&](int i, const auto& use) {
            const size_t at = i / block_count * part_stride_ + blocks_[i % block_count].first;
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

    float* output(int token) const { return out_ + size_t(token) * rows_.length; }
    const uint8_t* column(int c) const { return rows_.data + rows_.row_bytes * c / rows_.padded; }

    // From integer sums to outputs.
    void finish(int token, Range block, const int32_t* sums) const {
        finish_block(kernels_, rows_, selection_.scaling(token), block, sums, bias_, add_,
                     output(token));
    }

    // From float sums to outputs.
    void write(int token, Range range, const float* sums) const {
        kernels_.rescale(sums, std::min(range.size, rows_.length - range.first), 1, nullptr, 1,
                         bias_ ? bias_ + range.first : nullptr, add_, output(token) + range.first);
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
    const size_t part_stride_;
    std::optional<PlaneProduct> joined_, split_;
};

}  // namespace

void weighted_sum(Cpu& cpu, const Rows& rows, const Selector* selector, const float* bias,
                  const float* x, int tokens, Method method, bool add, float* out) {
    if (tokens == 0) return;
    Selection selection(cpu, rows, selector, x, tokens);
    WeightedSum sum(cpu, rows, selection, bias, add, out);
    method = choose_for_sum(rows, selection.reads(), method);
    if (!rows.nibbles())
        method == Method::dense ? sum.float_matmul() : sum.float_axpy();
    else if (method == Method::dense)
        sum.nibble_matmul();
    else
        sum.nibble_axpy(method == Method::shared ? kSweeping : 1);
}

}  // namespace hotcold
