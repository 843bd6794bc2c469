// From stored rotated rows to their floats, as an embedding needs.
#include <algorithm>
#include <cmath>

#include "operators.h"
#include "trellis_code.h"

namespace hotcold {
namespace {

// Column c of a plane of `bits`. In a run, each byte has one of every 32 columns.
int bits_at(const uint8_t* plane, int bits, int c) {
    const int bit = c / 32 * bits;
    return plane[bit / 8 * 32 + c % 32] >> bit % 8 & ((1 << bits) - 1);
}

// Of up to kBlock columns from `first`, which starts a block.
void find_levels(const Kernels& kernels, const Rows& rows, int r, int first, int end,
                 float* levels) {
    if (const int bits = rows.trellis_bits(r)) {
        uint8_t codes[kBlock];
        kernels.trellis.decode(bits, rows.trellis_row(r), rows.plane_bytes(bits), first, end,
                               codes);
        const float middle = float(trellis_code(bits).centre) - 0.5f;
        for (int c = 0; c < end - first; ++c) levels[c] = float(codes[c]) - middle;
        return;
    }
    const int low = rows.low_bits(r);
    const uint8_t *high_bits = rows.row(r), *low_bits = low ? rows.low_row(r) : nullptr;
    for (int c = first; c < end; ++c) {
        const int code = bits_at(high_bits, 4, c) << low | (low ? bits_at(low_bits, low, c) : 0);
        levels[c - first] = float(code - (8 << low)) + 0.5f;
    }
}

// Sums of levels are exact, so this rounds only once, as NumPy does. The kernel scales first, which
// is exact only where the size is a square.
void transform(const Kernels& kernels, float* x, int size) {
    if (size != 128) return kernels.hadamard(x, size, 0);
    kernels.hadamard(x, 64, 0), kernels.hadamard(x + 64, 64, 0);
    for (int c = 0; c < 64; ++c) {
        const float a = x[c], b = x[c + 64];
        x[c] = (a + b) * std::sqrt(0.5f), x[c + 64] = (a - b) * std::sqrt(0.5f);
    }
}

}  // namespace

void look_up(Cpu& cpu, const Rows& rows, const int* which, int count, float* out) {
    const Timed timed(cpu, Stage::vectors);
    cpu.pool.run(count, [&](int t, int) {
        const int r = which[t];
        for (int first = 0; first < rows.length; first += kBlock) {
            const int size = std::min(kBlock, rows.padded - first);
            alignas(64) float x[kBlock];
            find_levels(cpu.kernels, rows, r, first, first + size, x);
            for (int c = 0; c < size; c += block_size(size - c))
                transform(cpu.kernels, x + c, block_size(size - c));
            for (int c = first; c < std::min(first + size, rows.length); ++c)
                out[size_t(t) * rows.length + c] = x[c - first] * rows.scales[r] * rows.columns[c];
        }
    });
}

}  // namespace hotcold
