#include "plane_product.h"

#include "planes.h"
#include "trellis_planes.h"

namespace hotcold {
namespace {

// Blocks of planes that are prefetched at a time. They wait in the L2 cache beside the sums.
constexpr int kFetchedBlocks = 8;

// Appends where some rows of a plane keep these columns, and for its first row their scales.
Runs* list_runs(const Rows& rows, const Plane& plane, Range own, Range columns, Runs* runs) {
    const auto add = [&](const uint8_t* first, size_t stride, int bits, int further = 0) {
        const int at = columns.first / 8 * bits;
        const int bytes =
            std::min(int(plane_bytes(columns.size, bits)) + further, int(stride) - at);
        *runs++ = {first + own.first * stride + at, stride, own.size, bytes};
    };
    if (plane.rows) add(plane.rows, rows.row_bytes, 4);
    if (plane.thin) add(plane.thin, plane.thin_bytes, plane.thin_bits);
    // A block's last codes reach into the next run.
    if (plane.codes) add(plane.codes, plane.code_bytes, plane.trellis_bits, 32);
    if (const int each = rows.scale_rows() / 2; plane.scales && own.first == 0)
        *runs++ = {plane.scales + each * columns.first, 0, 1, each * columns.size};
    return runs;
}

}  // namespace

PlaneProduct::PlaneProduct(const Kernels& kernels, const Rows& rows, bool joined)
    : kernels_(kernels),
      rows_(rows),
      doubled_(joined ? ceil_div(rows.wide, kGroup) : rows.refined_groups()) {
    planes_.reserve(first_plane(rows.groups()));
    for (int g = 0; g < rows.groups(); ++g) {
        planes_.push_back(g < rows.even_groups() ? high_plane(rows, g) : trellis_plane(rows, g));
        if (g >= rows.refined_groups()) continue;
        Plane low = low_plane(rows, g);
        if (g >= doubled_) {
            low.rows = planes_.back().rows, low.group = g;
            planes_.pop_back();
        }
        planes_.push_back(low);
    }
}

// Patches go along a few planes, and so take a little of many rows, which memory serves slowly.
// Meanwhile they prefetch the next planes row by row.
void PlaneProduct::add(Range run, Range columns, const Tokens& tokens) const {
    const int blocks = ceil_div(columns.size, kBlock), last = first_plane(run.end());
    const int most = std::clamp(kFetchedBlocks / blocks, 1, kPlanes);
    for (int first = first_plane(run.first); first < last; first += most)
        for (int block = 0; block < blocks; ++block) {
            Runs ahead[2 * kPlanes], *end = ahead;
            for (int next = first + most; next < std::min(first + 2 * most, last); ++next) {
                const int size = planes_[next].count, from = size * block / blocks;
                const Range own = {from, size * (block + 1) / blocks - from};
                if (own.size) end = list_runs(rows_, planes_[next], own, columns, end);
            }
            const int at = block * kBlock;
            rows_.integers(kernels_).matmul(
                {&planes_[first], std::min(most, last - first), rows_.row_bytes, columns.first + at,
                 std::min(kBlock, columns.size - at), tokens.groups, tokens.group_stride,
                 tokens.count, rows_.inverse_top(), tokens.sums + at, tokens.sums_stride, ahead,
                 int(end - ahead)});
        }
}

}  // namespace hotcold
