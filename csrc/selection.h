// From a batch's inputs to the multipliers of a matrix's rows, which are zero for skipped rows.
#pragma once

#include "chooser.h"
#include "planes.h"

namespace hotcold {

// It lives in the Cpu's scratch.
class Selection {
public:
    // x is (tokens, rows.count). Without a selector, the inputs are the multipliers.
    Selection(Cpu& cpu, const Rows& rows, const Selector* selector, const float* x, int tokens);

    const Reads& reads() const { return reads_; }
    // Whether a token may leave thin bits unread.
    bool coarse(int token) const { return coarse_[token]; }

    // For float rows.
    const float* values(int token) const { return values_ + token * value_stride_; }
    size_t value_stride() const { return value_stride_; }

    // For rows of nibbles, laid out as in planes.h. A lone token's groups are ready only after
    // `round`, which the thread that sweeps them calls. Its scaling is ready when they all are.
    const Group* groups(int token) const { return groups_ + token * group_stride_; }
    size_t group_stride() const { return group_stride_; }
    void round(Range run);
    Scaling scaling(int token) const {
        return {scalings_[token].unit, scalings_[token].total + total_};
    }

private:
    struct Counts {
        int skipped = 0, rows = 0, low_rows[3] = {};  // the last: of 8, 6 and 5 bits
        int trellis_rows[4] = {};                     // among `rows`: of 5, 4, 3 and 2 bits
    };
    // Where one token's work in progress lies.
    struct Work {
        float *values, *peaks;
        int8_t* fine;  // for each refined row, whether its low bits are read
    };

    Work work_in(int place) const;
    void select_alone(const float* x);
    void select_each(const float* x, int tokens);
    void fetch_inputs(const float* x, Range run) const;
    Counts select(const float* x, int token, bool sparse, Range run, const Work& work) const;
    bool skips_too_much(const Counts& counts) const;
    void record(int token, bool sparse, const Counts& counts);
    int32_t round(int token, Range run, const Work& work) const;

    Cpu& cpu_;
    const Rows& rows_;
    const Selector* const selector_;
    const size_t value_stride_, peak_stride_, group_stride_;
    float *values_, *peaks_;
    int8_t* fine_;
    Group* const groups_;
    Scaling* const scalings_;
    std::vector<char> coarse_;
    Reads reads_;
    alignas(64) std::atomic<int32_t> total_{0};  // a lone token's
};

}  // namespace hotcold
