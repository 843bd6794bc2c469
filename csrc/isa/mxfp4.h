// The loops over MXFP4 rows. A nibble is a 4-bit float, and its code is twice that: a whole number
// from -12 to 12. A group's products add up in an int16, and each column's scale is a shift, so the
// sums have the same bits on every instruction set.
//
// The instruction set's own header comes first. As portable_mxfp4.h explains, it supplies `Codes`,
// `Shorts` and four functions on them.
#pragma once

#include <cstring>

#include "isa/prefetch.h"
#include "isa/unroll.h"

namespace hotcold {
namespace {

// Two neighbouring multipliers, twice: only 32-bit broadcasts from memory are free.
inline int32_t twin_of(const int8_t* values) {
    uint16_t pair;
    memcpy(&pair, values, sizeof pair);
    return int32_t(pair * 0x10001u);
}

template <bool First, bool Last>
void mxfp4_sweep(const Pass& pass, const Pass& next, size_t offset, int bytes, Shorts* narrow,
                 int32_t* sums) {
    const Pass at = pass;  // a copy, which no store can change
    const int32_t front = twin_of(at.values), back = twin_of(at.values + 2);
    const Shorts start = start_shorts(at.start);
    const ptrdiff_t end = offset + bytes, ahead = bytes < kAhead ? bytes : kAhead;
    for (ptrdiff_t j = offset; j < end; j += 32, narrow += 4, sums += 64) {
        // Two rows' cache lines a step, and near the end those of the next pass.
        const bool within = j + ahead < end;
        const uint8_t* const* wanted = (within ? pass : next).rows + (j >> 4 & 2);
        for (int r = 0; r < 2; ++r)
            __builtin_prefetch(wanted[r] + j + ahead - (within ? 0 : bytes));
        if (First) fetch_far(at.scales + 2 * j);
        Codes codes[4];
        Shorts held[4];
        decode_pairs(at.rows[0] + j, at.rows[1] + j, codes);
        for (int v = 0; v < 4; ++v) held[v] = add_pairs(First ? start : narrow[v], codes[v], front);
        decode_pairs(at.rows[2] + j, at.rows[3] + j, codes);
        for (int v = 0; v < 4; ++v) {
            held[v] = add_pairs(held[v], codes[v], back);
            if (Last)
                add_shifted(held[v], v, at.scale, at.scales + 2 * j, sums);
            else
                narrow[v] = held[v];
        }
    }
}

void mxfp4_axpy(const Pass* passes, int count, size_t offset, int columns, float, int32_t* sums) {
    Shorts narrow[kTile / 16];
    for (int p = 0; p < count; ++p) {
        const bool first = p == 0 || passes[p - 1].scale, last = passes[p].scale;
        const auto variant = first ? (last ? mxfp4_sweep<true, true> : mxfp4_sweep<true, false>)
                                   : (last ? mxfp4_sweep<false, true> : mxfp4_sweep<false, false>);
        variant(passes[p], passes[p + 1], offset, columns / 2, narrow, sums);
    }
}

// A token's group, ready to broadcast.
struct Twins {
    int32_t pairs[kGroup / 2];
    Shorts start;
    int scale;
};

// One half of 64 columns, for up to six tokens. Inlined, its sums may not stay in registers.
template <int Tokens>
__attribute__((noinline)) void mxfp4_multiply(const Codes (*codes)[4], ptrdiff_t half,
                                              const Twins* __restrict twins, const uint8_t* shifts,
                                              int32_t* sums, ptrdiff_t stride) {
    Shorts narrow[Tokens][2];
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t) narrow[t][0] = narrow[t][1] = twins[t].start;
#pragma GCC unroll 2
    for (int p = 0; p < kGroup / 2; ++p) {
        const Codes left = codes[p][2 * half], right = codes[p][2 * half + 1];
#pragma GCC unroll 6
        for (int t = 0; t < Tokens; ++t) {
            narrow[t][0] = add_pairs(narrow[t][0], left, twins[t].pairs[p]);
            narrow[t][1] = add_pairs(narrow[t][1], right, twins[t].pairs[p]);
        }
    }
#pragma GCC unroll 6
    for (int t = 0; t < Tokens; ++t)
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v)
            add_shifted(narrow[t][v], v, twins[t].scale, shifts + 32 * half,
                        sums + t * stride + 32 * half);
}

void mxfp4_matmul(const Patch& patch) {
    Codes codes[kBlock / 64][kGroup / 2][4];
    const int strips = patch.columns / 64;
    Fetcher fetcher(patch, patch.count * kGroup / 2);
    for (const Plane* plane = patch.planes; plane < patch.planes + patch.count; ++plane) {
        for (int p = 0; p < kGroup / 2; ++p) {
            const uint8_t* row = plane->rows + 2 * p * patch.row_bytes + patch.first / 2;
            fetcher.step();
            for (int s = 0; s < strips; ++s)
                decode_pairs(row + 32 * s, row + patch.row_bytes + 32 * s, codes[s][p]);
        }
        in_tiles<6>(patch.tokens, [&](int token, auto size) {
            Twins twins[size];
            for (int t = 0; t < size; ++t) {
                const Group& group = patch.groups[(token + t) * patch.group_stride + plane->group];
                for (int p = 0; p < kGroup / 2; ++p)
                    twins[t].pairs[p] = twin_of(group.values + 2 * p);
                twins[t].start = start_shorts(group.start), twins[t].scale = group.scale;
            }
            int32_t* sums = patch.sums + token * patch.sums_stride;
            for (int s = 0; s < strips; ++s)
                for (int half = 0; half < 2; ++half)
                    mxfp4_multiply<size>(codes[s], half, twins,
                                         plane->scales + patch.first + 64 * s, sums + 64 * s,
                                         patch.sums_stride);
        });
    }
}

void mxfp4_to_floats(const int32_t* sums, int columns, float* out) {
    for (int c = 0; c < columns; ++c) out[c] = float(sums[c]);
}

}  // namespace
}  // namespace hotcold
