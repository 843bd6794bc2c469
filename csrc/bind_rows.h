// Matrices and sites as Python gives them, checked.
#pragma once

#include <cmath>

#include "bind_checks.h"

namespace hotcold {

// The largest magnitude among `count` float16s that lie `stride` bytes apart.
inline float largest_half(const uint8_t* first, size_t count, size_t stride) {
    int bits = 0;
    for (size_t i = 0; i < count; ++i, first += stride)
        bits = std::max(bits, first[0] | (first[1] & 0x7F) << 8);
    if (bits >= 0x7C00) return NAN;
    return bits < 0x400 ? std::ldexp(float(bits), -24)
                        : std::ldexp(float(0x400 | (bits & 0x3FF)), (bits >> 10) - 25);
}

// The view, with the arrays that it points into kept alive.
struct OwnedRows : Rows {
    OwnedRows(const std::string& name, size_t row_length, Bytes bytes, Vector row_scales,
              Vector column_scales, Bytes low_of_six, Bytes low_of_five, Bytes trellis5,
              Bytes trellis4, Bytes trellis3, Bytes trellis2)
        : Rows(),
          bytes_(bytes),
          thin6_(low_of_six),
          thin5_(low_of_five),
          trellis_{trellis5, trellis4, trellis3, trellis2},
          scales_(row_scales),
          columns_(column_scales) {
        format = named<Format>(name, {"f16", "q4_0", "q4_0_t", "rotated", "mxfp4_t"},
                               "unknown row format");
        const bool rotated = format == Format::rotated, transposed = scale_rows() > 0;
        length = size_of(row_length);
        padded = round_up(length, nibbles() ? 64 : 32);
        row_bytes = padded / 32 * (nibbles() ? 16 : format == Format::f16 ? 64 : 18);
        require(bytes.shape(0) == 0 || bytes.shape(1) == row_bytes,
                "the rows do not have the bytes that their length needs");
        const int stored = rotated && bytes.shape(0) == 0 ? 0 : size_of(bytes.shape(0));
        require(!transposed || stored % (kGroup + scale_rows()) == 0,
                "q4_0_t and mxfp4_t rows come in whole groups");
        count = rotated      ? size_of(row_scales.size())
                : transposed ? stored / (kGroup + scale_rows()) * kGroup
                             : stored;
        even = count;
        for (int index = 3; index >= 0; --index) {
            trellis[index] = trellis_[index].data(), trellis_ends[index] = even;
            even -= plane_rows(trellis_[index], 5 - index);
        }
        wide = rotated ? stored - even : 0;
        six = plane_rows(low_of_six, 2), five = plane_rows(low_of_five, 1);
        thin6 = low_of_six.data(), thin5 = low_of_five.data();
        for (const int end :
             {wide, wide + six, refined(), even, trellis_ends[0], trellis_ends[1], trellis_ends[2]})
            require(end == count || (end >= 0 && end < count && end % kGroup == 0),
                    "rows of each width must end with whole groups, or with the matrix");
        require(refined() <= even, "there are more low bits than rows of even levels");
        require((!rotated && format != Format::mxfp4_t) || column_scales.size() == size_t(padded),
                "wrong number of column scales");
        require(format == Format::f16 || padded / kGroup <= kMostWeight, "the rows are too long");
        data = bytes.data(), scales = rotated ? row_scales.data() : nullptr,
        columns = column_scales.data();
        if (format == Format::q4_0) top = largest_half(data, bytes.size() / 18, 18);
        if (format == Format::q4_0_t)
            top = largest_half(row(count), size_t(count / kGroup) * padded, 2);
    }

    void require_summable() const {
        require(!nibbles() || ceil_div(count, kGroup) + 16 * ceil_div(wide, kGroup) <= kMostWeight,
                "too many rows for an exact sum");
    }

    void require_dot(const std::optional<Vector>& bias) const {
        require(!scale_rows(), "q4_0_t and mxfp4_t rows can only be summed");
        require(!bias || bias->size() == size_t(count), "the bias needs one entry a row");
    }

private:
    int plane_rows(const Bytes& plane, int bits) const {
        if (plane.shape(0) == 0) return 0;
        require(format == Format::rotated, "only rotated rows have thin or trellis planes");
        require(plane.shape(1) == plane_bytes(bits),
                "a plane does not have the bytes that its length needs");
        return size_of(plane.shape(0));
    }

    Bytes bytes_, thin6_, thin5_, trellis_[4];
    Vector scales_, columns_;
};

struct Site {
    Site(const OwnedRows& matrix, Array<const int32_t, 1> inputs, Vector centres, Vector row_norms,
         Vector biases)
        : rows(matrix),
          order(inputs.data(), inputs.data() + inputs.size()),
          centre(centres),
          norms(row_norms),
          bias(biases) {
        const size_t count = rows.count;
        rows.require_summable();
        require(order.size() == count && centre.size() == count && norms.size() == count,
                "order, centre and norms need one entry a row");
        require(bias.size() == size_t(rows.length), "the bias needs one entry a column");
        for (int32_t input : order)
            require(input >= 0 && input < rows.count, "an input index is out of range");
    }

    // A cutoff is a threshold, a limit and a fine threshold.
    Selector selector(const std::array<float, 3>& cutoff, const bool* sparse) const {
        return {order.data(), centre.data(), norms.data(), cutoff[0], cutoff[1], sparse, cutoff[2]};
    }

    OwnedRows rows;
    std::vector<int32_t> order;  // a copy, so that it cannot change after the check
    Vector centre, norms, bias;
};

}  // namespace hotcold
