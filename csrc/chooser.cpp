// Costs are in units of one row times one token in a dense panel, measured with AVX2.
#include "chooser.h"

#include <algorithm>
#include <cmath>

namespace hotcold {
namespace {

constexpr int kMostSparseTokens = 32;  // whose sums stay in the cache

// A weighted sum. Sparse: for each row that a token reads.
constexpr double kFloatRow = 4, kNibbleRow = 1.9, kThinRow = 1.3, kTrellisRow = 3.4;
// Shared: decoding a trellis row that any of a few tokens reads, and each one's product with it.
constexpr double kSharedDecode = 2.6, kSharedProduct = 1.15;
// Dense: fetching and unpacking each row.
constexpr double kDenseUnpack = 3.5, kFloatUnpack = 9;

// A dot product: each row that a token reads, or transposing every row.
constexpr double kRotatedDot = 1.7, kTrellisDot = 3.6, kBlocksDot = 2.6, kTranspose = 24;
// Of a trellis row that all tokens read: each one's product, once it is decoded.
constexpr double kSharedDot = 1.5;

// That of all rows but the trellis ones.
double even_cost(const Rows& rows, const Reads& reads) {
    if (!rows.nibbles()) return kFloatRow * double(reads.rows);
    const int64_t nibble_rows = reads.rows - reads.trellis_rows + reads.low_nibbles;
    return kNibbleRow * double(nibble_rows) + kThinRow * double(reads.thin_rows);
}

double shared_cost(const Rows& rows, const Reads& reads) {
    const int count = rows.count - rows.even, turns = ceil_div(reads.tokens, kSweeping);
    // As if each token chose its rows by itself.
    const double chance = double(reads.trellis_rows) / count / reads.tokens;
    const double read = count * (1 - std::pow(1 - chance, double(reads.tokens) / turns));
    return read * (kSharedDecode * turns + kSharedProduct * reads.tokens);
}

double dense_cost(const Rows& rows, const Reads& reads) {
    if (!rows.nibbles()) return (reads.tokens + kFloatUnpack) * rows.count;
    const double joined = (reads.tokens + kDenseUnpack) * (rows.count + rows.wide);
    if (reads.coarse_tokens == 0) return joined;
    return joined + (reads.coarse_tokens + kDenseUnpack) * (rows.six + rows.five);
}

}  // namespace

Method choose_for_sum(const Rows& rows, const Reads& reads, Method asked) {
    if (asked != Method::automatic) return asked;
    if (reads.tokens > kMostSparseTokens) return Method::dense;
    const double alone = kTrellisRow * double(reads.trellis_rows);
    const double shared = reads.trellis_rows && reads.tokens > 1 ? shared_cost(rows, reads) : alone;
    if (even_cost(rows, reads) + std::min(alone, shared) >= dense_cost(rows, reads))
        return Method::dense;
    return shared < alone ? Method::shared : Method::sparse;
}

Method choose_for_dot(const Rows& rows, const Reads& reads, Method asked) {
    if (rows.format == Format::f16) return Method::sparse;
    if (asked != Method::automatic) return asked == Method::dense ? Method::dense : Method::sparse;
    const double each = rows.format == Format::rotated ? kRotatedDot : kBlocksDot;
    const double decodings =
        reads.whole ? double(ceil_div(reads.tokens, kSharing)) / reads.tokens : 1;
    const double trellis = kSharedDot + decodings * (kTrellisDot - kSharedDot);
    const double sparse =
        each * double(reads.rows - reads.trellis_rows) + trellis * double(reads.trellis_rows);
    const double dense = (reads.tokens + kTranspose) * rows.count;
    return sparse > dense ? Method::dense : Method::sparse;
}

}  // namespace hotcold
