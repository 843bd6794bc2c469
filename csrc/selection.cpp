#include "selection.h"

#include <algorithm>
#include <cmath>

#include "multipliers.h"

namespace hotcold {
namespace {

constexpr int kLeastGroups = 8;   // in a task that selects for a part of one token
constexpr int kMxfp4Centre = 16;  // its codes reach 12

int count_nonzero(const float* values, int count) {
    int found = 0;
    for (int i = 0; i < count; ++i) found += values[i] != 0;
    return found;
}

// Flags the values that are not zero and, if there are norms, reach the threshold. Counts them.
int flag_large(const float* values, const float* norms, int count, float threshold,
               int8_t* __restrict flags) {
    int found = 0;
    for (int i = 0; i < count; ++i) {
        const bool large = !norms || std::abs(values[i]) * norms[i] >= threshold;
        flags[i] = large & (values[i] != 0);
        found += flags[i];
    }
    return found;
}

}  // namespace

Selection::Selection(Cpu& cpu, const Rows& rows, const Selector* selector, const float* x,
                     int tokens)
    : cpu_(cpu),
      rows_(rows),
      selector_(selector),
      // An odd number of cache lines, so that tokens do not compete for the same sets.
      value_stride_(size_t(rows.groups()) * kGroup + 16),
      peak_stride_(round_up(rows.groups(), 16)),
      group_stride_(rows.groups() + rows.refined_groups()),
      groups_(cpu.groups.get(tokens * group_stride_)),
      scalings_(cpu.scalings.get(tokens)),
      coarse_(tokens) {
    const Timed timed(cpu, Stage::selection);
    // Floats are the multipliers themselves. For nibbles they are a thread's scratch.
    const size_t places = rows.nibbles() && tokens > 1 ? cpu.pool.threads() : tokens;
    values_ = cpu.inputs.get(places * value_stride_);
    peaks_ = cpu.peaks.get(places * peak_stride_);
    fine_ = cpu.flags.get(places * value_stride_);
    reads_.tokens = tokens;
    if (tokens == 1)
        select_alone(x);
    else
        select_each(x, tokens);
}

Selection::Work Selection::work_in(int place) const {
    return {values_ + place * value_stride_, peaks_ + place * peak_stride_,
            fine_ + place * value_stride_};
}

// Threads share out the token's rows.
void Selection::select_alone(const float* x) {
    const int groups = rows_.groups();
    const int step = std::max(kLeastGroups, ceil_div(groups, cpu_.pool.threads()));
    std::vector<Counts> parts(ceil_div(groups, step));
    const auto select_all = [&](bool sparse) {
        cpu_.pool.run(int(parts.size()), [&](int task, int) {
            const Range run = {task * step, std::min(step, groups - task * step)};
            fetch_inputs(x, run);
            parts[task] = select(x, 0, sparse, run, work_in(0));
        });
        Counts all;
        for (const Counts& part : parts) {
            all.skipped += part.skipped, all.rows += part.rows;
            for (int width = 0; width < 3; ++width) all.low_rows[width] += part.low_rows[width];
            for (int width = 0; width < 4; ++width)
                all.trellis_rows[width] += part.trellis_rows[width];
        }
        return all;
    };
    bool sparse = selector_ && selector_->sparse[0];
    Counts counts = select_all(sparse);
    if (skips_too_much(counts)) sparse = false, counts = select_all(false);
    record(0, sparse, counts);
    if (!rows_.nibbles()) return;
    share_peaks(rows_, groups, peaks_);
    scalings_[0] = {choose_unit(rows_, peaks_, groups), 0};
}

// Threads share out the tokens.
void Selection::select_each(const float* x, int tokens) {
    const Range all = {0, rows_.groups()};
    std::vector<Counts> counts(tokens);
    std::vector<char> sparse(tokens);
    cpu_.pool.run(tokens, [&](int t, int thread) {
        const float* input = x + size_t(t) * rows_.count;
        const Work work = work_in(rows_.nibbles() ? thread : t);
        fetch_inputs(input, t < cpu_.pool.threads() ? all : Range{});
        sparse[t] = selector_ && selector_->sparse[t];
        counts[t] = select(input, t, sparse[t], all, work);
        if (skips_too_much(counts[t]))
            sparse[t] = false, counts[t] = select(input, t, false, all, work);
        if (!rows_.nibbles()) return;
        share_peaks(rows_, all.size, work.peaks);
        scalings_[t].unit = choose_unit(rows_, work.peaks, all.size);
        scalings_[t].total = round(t, all, work);
    });
    for (int t = 0; t < tokens; ++t) record(t, sparse[t], counts[t]);
}

// Asks for a token's inputs, which other cores wrote, and for what the selector keeps about a run
// of groups, which the weights have pushed out of the caches.
void Selection::fetch_inputs(const float* x, Range run) const {
    fetch(x, rows_.count);
    const int end = std::min(run.end() * kGroup, rows_.count);
    for (int r = run.first * kGroup; selector_ && r < end; r += 16) {
        fetch(selector_->order + r, 1), fetch(selector_->centre + r, 1);
        fetch(selector_->norms + r, 1);
        if (rows_.scales) fetch(rows_.scales + r, 1);
    }
}

// Centres the inputs of a run of groups, and zeroes the small ones. For rows of nibbles, also flags
// those that read their low bits, and finds each group's peak.
Selection::Counts Selection::select(const float* x, int token, bool sparse, Range run,
                                    const Work& work) const {
    const int first = run.first * kGroup, end = std::min(run.end() * kGroup, rows_.count);
    Counts counts;
    if (selector_)
        counts.skipped = cpu_.kernels.select(
            x, selector_->order + first, selector_->centre + first, selector_->norms + first,
            end - first, sparse ? selector_->threshold_of(token) : 0, work.values + first);
    else
        std::copy(x + first, x + end, work.values + first);
    const auto count_within = [&](Range rows) {
        const int from = std::clamp(rows.first, first, end);
        return count_nonzero(work.values + from, std::clamp(rows.end(), first, end) - from);
    };
    counts.rows = count_within({0, rows_.even});
    for (int width = 0; width < 4; ++width)
        counts.rows += counts.trellis_rows[width] = count_within(rows_.trellis_rows(5 - width));
    if (!rows_.nibbles()) return counts;

    const float fine = sparse ? selector_->fine_of(token) : 0;
    const int bounds[] = {0, rows_.wide, rows_.wide + rows_.six, rows_.refined()};
    for (int width = 0; width < 3; ++width) {
        const int from = std::clamp(bounds[width], first, end);
        const int to = std::clamp(bounds[width + 1], first, end);
        const float* norms = fine > 0 ? selector_->norms + from : nullptr;
        counts.low_rows[width] =
            flag_large(work.values + from, norms, to - from, fine, work.fine + from);
    }
    std::fill(work.values + end, work.values + run.end() * kGroup, 0.0f);
    std::fill(work.fine + end, work.fine + run.end() * kGroup, 0);
    find_peaks(cpu_.kernels, rows_, rows_.scales, rows_.count, run, work.values, work.peaks);
    if (rows_.format == Format::mxfp4_t) limit_peaks(kMxfp4Centre, run, work.values, work.peaks);
    return counts;
}

bool Selection::skips_too_much(const Counts& counts) const {
    return selector_ && counts.skipped > double(selector_->limit) * rows_.count;
}

void Selection::record(int token, bool sparse, const Counts& counts) {
    const auto [wide, six, five] = counts.low_rows;
    coarse_[token] = sparse && selector_->fine_of(token) > 0 && rows_.refined() > rows_.wide;
    reads_.rows += counts.rows, reads_.low_nibbles += wide, reads_.thin_rows += six + five;
    if (coarse_[token]) ++reads_.coarse_tokens;
    const int scale_rows = rows_.scale_rows() * rows_.groups();
    int even = counts.rows;
    size_t trellis_bytes = 0;
    for (int width = 0; width < 4; ++width) {
        even -= counts.trellis_rows[width];
        trellis_bytes += counts.trellis_rows[width] * rows_.plane_bytes(5 - width);
    }
    reads_.trellis_rows += counts.rows - even;
    cpu_.bytes_read += (even + wide + scale_rows) * rows_.row_bytes + trellis_bytes +
                       six * rows_.plane_bytes(2) + five * rows_.plane_bytes(1);
    cpu_.weights_skipped += int64_t(counts.skipped) * rows_.length;
}

void Selection::round(Range run) {
    if (reads_.tokens == 1) total_ += round(0, run, work_in(0));
}

// Returns the run's part of the scaling's total.
int32_t Selection::round(int token, Range run, const Work& work) const {
    Group* groups = groups_ + token * group_stride_;
    const int32_t total = round_groups(cpu_.kernels, rows_, scalings_[token].unit, run, work.values,
                                       work.peaks, groups);
    return total + keep_low_bits(rows_, run, groups, work.fine, groups + rows_.groups());
}

}  // namespace hotcold
