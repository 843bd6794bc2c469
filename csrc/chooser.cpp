// Costs are in units of one row times one token in a dense panel, measured with AVX2.
#include "chooser.h"

#include <algorithm>
#include <cmath>

namespace hotcold {
namespace {

constexpr int kMostSparseTokens = 32;  // whose sums stay in the cache

// A weighted sum. Sparse: for each row that a token reads.
constexpr double kFloatRow = 4, kNibbleRow = 1.9, kThinRow = 1.3;
// Shared: unpacking a row that any token reads, and each token's product with it.
constexpr double kSharedUnpack = 1.3, kSharedProduct = 0.95, kSharedThinRow = 1.4;
// Dense: fetching and unpacking each row.
constexpr double kDenseUnpack = 9;

// A dot product: each row that a token reads, or transposing every row.
constexpr double kRotatedDot = 1.7, kBlocksDot = 2.6, kTranspose = 24;

double sparse_cost(const Rows& rows, const Reads& reads) {
    if (!rows.nibbles()) return kFloatRow * double(reads.rows);
    return kNibbleRow * double(reads.rows + reads.low_nibbles) + kThinRow * double(reads.thin_rows);
}

double shared_cost(const Rows& rows, const Reads& reads) {
    // As if each token chose its rows by itself.
    const auto read_by_any = [&](int64_t read, int count) {
        if (count == 0) return 0.0;
        return count * (1 - std::pow(1 - double(read) / count / reads.tokens, reads.tokens));
    };
    const double read =
        read_by_any(reads.rows, rows.count) + read_by_any(reads.low_nibbles, rows.wide);
    const double each =
        kSharedUnpack * ceil_div(reads.tokens, kSharing) + kSharedProduct * reads.tokens;
    // Thin bits are added for the tokens that read them, or joined and taken off for the others.
    const double thin = rows.six + rows.five, added = double(reads.thin_rows);
    const double joined = thin * (ceil_div(reads.tokens, kSharing) + reads.tokens) - added;
    return each * read + kSharedThinRow * std::min(added, joined);
}

double dense_cost(const Rows& rows, const Reads& reads) {
    const double joined = (reads.tokens + kDenseUnpack) * (rows.count + rows.wide);
    if (reads.coarse_tokens == 0) return joined;
    return joined + (reads.coarse_tokens + kDenseUnpack) * (rows.six + rows.five);
}

}  // namespace

Method choose_for_sum(const Kernels& kernels, const Rows& rows, const Reads& reads, Method asked) {
    const bool can_share = rows.format == Format::rotated && kernels.nibbles.shared_axpy;
    if (asked != Method::automatic)
        return asked == Method::shared && !can_share ? Method::sparse : asked;
    if (reads.tokens > kMostSparseTokens) return Method::dense;
    const double sparse = sparse_cost(rows, reads), dense = dense_cost(rows, reads);
    const double shared = can_share && reads.tokens > 1 ? shared_cost(rows, reads) : INFINITY;
    if (shared < sparse && shared < dense) return Method::shared;
    return sparse < dense ? Method::sparse : Method::dense;
}

Method choose_for_dot(const Rows& rows, const Reads& reads, Method asked) {
    if (rows.format == Format::f16) return Method::sparse;
    if (asked != Method::automatic) return asked == Method::dense ? Method::dense : Method::sparse;
    const double each = rows.format == Format::rotated ? kRotatedDot : kBlocksDot;
    const double dense = (reads.tokens + kTranspose) * rows.count;
    return each * double(reads.rows) > dense ? Method::dense : Method::sparse;
}

}  // namespace hotcold
