// Random and extreme inputs for compare.cpp.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"

namespace hotcold {

using Floats = std::vector<float>;

inline uint32_t random_bits() {
    static uint64_t state = 1;
    state = state * 0x5851F42D4C957F2D + 1;
    return uint32_t(state >> 33);
}

inline Floats uniform(size_t count, float least = -1, float most = 1) {
    Floats values(count);
    for (float& value : values) value = least + (most - least) * float(random_bits()) * 0x1p-31f;
    return values;
}

// Bytes that end at an unreadable page, so that reading past them is a crash.
class Fenced {
public:
    explicit Fenced(size_t size) {
        const size_t page = getpagesize(), usable = (size / page + 1) * page;
        mapped_ = usable + page;
        first_ = static_cast<uint8_t*>(
            mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        mprotect(first_ + usable, page, PROT_NONE);
        data = first_ + usable - size;
    }
    Fenced(const Fenced&) = delete;
    ~Fenced() { munmap(first_, mapped_); }

    uint8_t* data;

private:
    uint8_t* first_;
    size_t mapped_;
};

// The last two: every nibble 0, or 15, and trellis rows with the least code, or the greatest.
enum Fill { kRandom = -1, kLeast = 0x00, kMost = 0xFF };

// The numbers of rotated rows of each width. Those left over have 4 even bits.
struct Mix {
    int wide, six, five;
    int trellis[4] = {};  // of 5, 4, 3 and 2 bits

    int coded() const { return trellis[0] + trellis[1] + trellis[2] + trellis[3]; }
};

inline Rows layout(Format format, int count, int length, Mix mix) {
    Rows rows = {};
    rows.format = format, rows.length = length;
    rows.count = rows.scale_rows() ? round_up(count, kGroup) : count;
    if (format != Format::rotated) mix = {};
    rows.wide = mix.wide, rows.six = mix.six, rows.five = mix.five;
    rows.even = rows.count - mix.coded();
    for (int index = 0, end = rows.even; index < 4; ++index)
        rows.trellis_ends[index] = end += mix.trellis[index];
    rows.padded = round_up(length, rows.nibbles() ? 64 : 32);
    rows.row_bytes = rows.padded / 32 * (rows.nibbles() ? 16 : format == Format::f16 ? 64 : 18);
    return rows;
}

// Trellis bytes in whose every block a step has the least or the greatest code in all 32 streams.
inline void fill_extreme(int bits, Fill fill, uint8_t* rows, size_t size, size_t row_bytes) {
    const auto write = [&](int byte, uint8_t* first, size_t count, size_t stride) {
        // At 5 bits, a step's windows lie in different runs.
        for (size_t i = 0; i < count; ++i)
            first[i] =
                uint8_t(bits < 5 ? byte : 17 * (i % stride / 32 % 5 ? byte / 16 : byte % 16));
    };
    int best = 0, farthest = -256;
    for (int byte = 0; byte < 256; ++byte) {
        uint8_t row[64], codes[kBlock];
        write(byte, row, sizeof row, sizeof row);
        kPortable.trellis.decode(bits, row, plane_bytes(64, bits), 0, 64, codes);
        for (const int code : {codes[0], codes[32]})
            if (const int far = fill == kMost ? code : -code; far > farthest)
                best = byte, farthest = far;
    }
    write(best, rows, size, row_bytes);
}

struct Matrix : Rows {
    Matrix(const Rows& shape, Fill fill)
        : Rows(shape),
          size((even + wide + scale_rows() * groups()) * row_bytes),
          bytes(size),
          low_of_six(six * plane_bytes(2)),
          low_of_five(five * plane_bytes(1)),
          row_scales(uniform(count, fill == kRandom ? 0.5f : 1)),
          column_scales(uniform(padded, fill == kRandom ? 0.5f : 1)) {
        const auto draw = [&] { return uint8_t(fill == kRandom ? random_bits() : int(fill)); };
        std::generate_n(bytes.data, size, draw);
        std::generate_n(low_of_six.data, six * plane_bytes(2), draw);
        std::generate_n(low_of_five.data, five * plane_bytes(1), draw);
        thin6 = low_of_six.data, thin5 = low_of_five.data;
        for (int index = 0; index < 4; ++index) {
            const int bits = 5 - index;
            const size_t coded_size = trellis_rows(bits).size * plane_bytes(bits);
            uint8_t* plane = (coded[index] = std::make_unique<Fenced>(coded_size))->data;
            if (fill == kRandom)
                std::generate_n(plane, coded_size, draw);
            else
                fill_extreme(bits, fill, plane, coded_size, plane_bytes(bits));
            trellis[index] = plane;
        }
        // Every float16 is below 2 in size, subnormals included, or else is the most negative one.
        const size_t first = nibbles() ? (even + wide) * row_bytes : 0;
        for (size_t i = first; i < size; i += format == Format::q4_0 ? 18 : 2) {
            const uint16_t half = fill == kRandom ? random_bits() & 0xBFFF : 0xFBFF;
            memcpy(bytes.data + i, &half, sizeof half);
        }
        // MXFP4's shifts are mostly small, and a few are beyond an int32's bits.
        for (size_t i = first; format == Format::mxfp4_t && i < size; ++i)
            bytes.data[i] = fill == kRandom ? uint8_t(random_bits() & (i % 9 ? 3 : 255)) : 0;
        top = fill == kRandom ? 2 : 65504;
        data = bytes.data, columns = column_scales.data();
        scales = format == Format::rotated ? row_scales.data() : nullptr;
    }

    size_t size;
    Fenced bytes, low_of_six, low_of_five;
    std::unique_ptr<Fenced> coded[4];
    Floats row_scales, column_scales;
};

// Tokens with from none to most of their values zero.
inline Floats random_tokens(int tokens, int size) {
    Floats x = uniform(size_t(tokens) * size);
    for (int t = 0; t < tokens; ++t)
        for (int i = 0; i < size; ++i)
            if (int(random_bits() % 16) < t * 7 % 16) x[t * size + i] = 0;
    return x;
}

// Tokens whose multipliers are all 127 or -127, then tokens with one outlier.
constexpr int kExtremeTokens = 8;
inline Floats extreme_tokens(int size) {
    const float rest[kExtremeTokens] = {1, -1, 1e20f, 1e-20f, 0, 1, 1, 1};
    Floats x;
    for (float value : rest) x.resize(x.size() + size, value);
    x[5 * size] = 1e5f, x[6 * size] = INFINITY, x[7 * size] = NAN;
    return x;
}

}  // namespace hotcold
