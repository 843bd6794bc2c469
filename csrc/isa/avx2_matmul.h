// AVX2: planes times many tokens. A patch is unpacked into the L1 cache as pairs of rows, which
// tiles of tokens then multiply.
#pragma once

#include "isa/avx2_trellis.h"

namespace hotcold {
namespace {

constexpr int kPairs = kGroup / 2;
constexpr int kTileTokens = 6;

// A token's group, ready to broadcast: only 32-bit broadcasts from memory are free.
struct Spread {
    alignas(32) int32_t pairs[kPairs];
    int32_t start;
    Scale scale;

    void set(const Group& group, int centre, int weight) {
        const Ints halves = _mm256_permute4x64_epi64(load_ints(group.values), 0xD8);
        store_ints(pairs, _mm256_unpacklo_epi16(halves, halves));
        store_ints(pairs + 8, _mm256_unpackhi_epi16(halves, halves));
        start = int32_t(uint16_t(group.start * (centre / 8)) * 0x10001u);
        scale = both_halves(group.scale * weight);
    }
};

// In assembly, since GCC copies the sums from register to register.
inline Ints add_in_place(Ints sums, Ints codes, Ints values) {
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(codes, values)));
    return sums;
}

// 32 columns of one plane for up to six tokens: twelve sums stay in registers. Inlined, they
// may not.
template <int Tokens, bool Scaled>
__attribute__((noinline)) void multiply(const Ints (*codes)[2], const F32 (*factors)[2],
                                        const Spread* __restrict spread, int32_t* sums,
                                        size_t stride) {
    Ints narrow[Tokens][2];
    each_of<2 * Tokens>([&](auto i) __attribute__((always_inline)) {
        narrow[i / 2][i % 2] = _mm256_set1_epi32(spread[i / 2].start);
    });
    each_of<kPairs>([&](auto p) __attribute__((always_inline)) {
        const Ints left = codes[p][0], right = codes[p][1];
        each_of<Tokens>([&](auto t) __attribute__((always_inline)) {
            const Ints values = _mm256_set1_epi32(spread[t].pairs[p]);
            narrow[t][0] = add_in_place(narrow[t][0], left, values);
            narrow[t][1] = add_in_place(narrow[t][1], right, values);
        });
    });
    each_of<2 * Tokens>([&](auto i) __attribute__((always_inline)) {
        constexpr int kToken = i / 2, kHalf = i % 2;
        widen<Scaled>(narrow[kToken][kHalf], spread[kToken].scale, factors[kHalf],
                      sums + 16 * kHalf);
        if (kHalf) sums += stride;
    });
}

using Unpacked = Ints[kBlock / 32][kPairs][2];  // one plane

template <int Bits, bool Nibbles>
void unpack(const Plane& plane, const Patch& patch, Unpacked& out) {
    const size_t offset = patch.first / 2;
    for (int p = 0; p < kPairs; ++p) {
        const uint8_t *rows[2] = {}, *thin[2] = {};
        for (int i = 0; i < 2; ++i) {
            const int r = 2 * p + i < plane.count ? 2 * p + i : 0;  // spare rows meet zeros
            if (Nibbles) rows[i] = plane.rows + r * patch.row_bytes + offset;
            if (Bits) thin[i] = plane.thin + r * plane.thin_bytes + thin_byte(offset, Bits);
        }
        each_step(patch.columns / 2, [&](auto step) __attribute__((always_inline)) {
            Ints four[4];
            interleave<Bits, step, Nibbles>(rows[0], rows[1], thin[0], thin[1], four);
            for (int v = 0; v < 4; ++v) out[2 * step + v / 2][p][v % 2] = four[v];
        });
    }
}

// The same for a plane of plain bytes.
void unpack_bytes(const Plane& plane, const Patch& patch, Unpacked& out) {
    for (int p = 0; p < kPairs; ++p) {
        const uint8_t* const rows[2] = {coded_row(plane, 2 * p), coded_row(plane, 2 * p + 1)};
        for (int s = 0; s < patch.columns / 32; ++s)
            for (int part = 0; part < kParts; ++part)
                out[s][p][part] = Ints(load_way(rows, 0, patch.first + 32 * s, part));
    }
}

// The same for trellis rows, which are decoded once they are interleaved.
template <int Bits>
void unpack_trellis(const Plane& given, int first, Unpacked& out) {
    const Plane plane = given;  // a copy, which no store can change
    for (int p = 0; p < kPairs; ++p) {
        const uint8_t* const stored[2] = {coded_row(plane, 2 * p), coded_row(plane, 2 * p + 1)};
        // From the L2 cache, and only a little ahead: the rows compete for the same sets.
        for (const uint8_t* row : stored)
            for (int line = 0; line <= kStreams * Bits; line += 64)
                __builtin_prefetch(row + 4 * plane.code_bytes + first / 8 * Bits + line);
        const auto decode = [&](auto rows, size_t at, size_t next,
                                int) __attribute__((always_inline)) {
            each_of<kParts>([&](auto part) __attribute__((always_inline)) {
                asm("" : "+r"(at), "+r"(next));  // as in trellis_axpy.h
                Decoder<Bits, WayBytes> decoder;
                each_of<kBlockSteps>([&](auto step) __attribute__((always_inline)) {
                    out[step][p][part] = Ints(decoder.template codes<step>(
                        [&](int k) { return load_way(rows, 0, run_at<Bits>(at, next, k), part); }));
                });
            });
        };
        each_block<Bits, 2>(stored, plane.code_bytes, first, first + 1, decode);
    }
}

void unpack_any(const Plane& plane, const Patch& patch, Unpacked& out) {
    if (plane.trellis_bits)
        return with_trellis(plane.trellis_bits,
                            [&](auto bits) { unpack_trellis<bits>(plane, patch.first, out); });
    if (plane.codes) return unpack_bytes(plane, patch, out);
    with_bits(plane.thin_bits, [&](auto bits) {
        (plane.rows ? unpack<bits, true> : unpack<bits, false>)(plane, patch, out);
    });
}

template <bool Scaled>
void multiply_patch(const Patch& patch) {
    alignas(64) Unpacked codes[kPlanes];
    F32 factors[kPlanes][kBlock / 32][2][2];
    const int count = patch.count, strips = patch.columns / 32;
    for (int g = 0; g < count; ++g) {
        unpack_any(patch.planes[g], patch, codes[g]);
        for (int v = 0; Scaled && v < 2 * strips; ++v)
            load_factors(patch.planes[g].scales + 2 * patch.first + 128 * (v / 4), v % 4,
                         patch.inverse_top, factors[g][v / 2][v % 2]);
    }
    const int tiles = (patch.tokens + kTileTokens - 1) / kTileTokens;
    Fetcher fetcher(patch, tiles * count * strips);
    const auto multiply_tile = [&](int token, auto size) {
        Spread spread[kPlanes][size];
        for (int g = 0; g < count; ++g) {
            const Plane& plane = patch.planes[g];
            const Group* group = patch.groups + token * patch.group_stride + plane.group;
            for (int t = 0; t < size; ++t, group += patch.group_stride)
                spread[g][t].set(*group, plane.centre, plane.weight);
        }
        int32_t* sums = patch.sums + token * patch.sums_stride;
        for (int s = 0; s < strips; ++s)
            for (int g = 0; g < count; ++g) {
                fetcher.step();
                multiply<size, Scaled>(codes[g][s], factors[g][s], spread[g], sums + 32 * s,
                                       patch.sums_stride);
            }
    };
    // Tiles of like size, since one of a token or two waits for its loads.
    for (int tile = 0, token = 0, end; tile < tiles; ++tile, token = end) {
        end = token + (patch.tokens - token) / (tiles - tile);
        in_tiles<kTileTokens>(end, multiply_tile, token);
    }
}

void nibble_matmul(const Patch& patch) {
    (patch.planes->scales ? multiply_patch<true> : multiply_patch<false>)(patch);
}

}  // namespace
}  // namespace hotcold
