// The loops over nibbles, for instruction sets that add four byte products into an int32 at once.
// A quad is one column's bytes from four rows, in one such lane. Sums lie in column order.
// The instruction set's own header comes first.
#pragma once

#include <cstring>

#include "isa/quads_fetch.h"
#include "isa/thin.h"
#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

constexpr int kStrip = 4 * kLanes;  // bytes in one vector, and columns in four vectors of sums
constexpr int kQuads = kGroup / 4;

// The column of a byte's low nibble. Its high one is 32 further on.
constexpr int column_of(int byte) { return byte / 32 * 64 + byte % 32; }

// Adds a group's sums, times its scale, to `sums`. The factors are Q4_0's.
template <bool Scaled>
inline void widen(Ints narrow, Ints scale, const Floats* factors, int32_t* sums) {
    const Ints before = load_ints(sums);
    store_ints(sums, Scaled ? add_rounded(before, narrow, scale, *factors)
                            : add_times(before, narrow, scale));
}

// One vector of each of four rows, from byte `at` on, as quads.
template <int Bytes, bool Ordered>
inline void load_quads(const uint8_t* const* rows, ptrdiff_t at, Ints out[4]) {
    Ints x[4];
    for (int r = 0; r < 4; ++r) x[r] = load_row<Bytes>(rows[r] + at);
    make_quads<Ordered>(x, out);
}

// The same for the thin bits that go with those nibbles, in the lowest bits of each byte.
template <int Bits, bool Ordered>
inline void load_thin_quads(const uint8_t* const* rows, size_t at, Ints out[4]) {
    Ints x[4];
    for (int r = 0; r < 4; ++r)
        x[r] = load_thin<Bits>(rows[r] + thin_byte(at, Bits), thin_shift(at, Bits));
    make_quads<Ordered>(x, out);
}

template <bool First, bool Last, int Bits, bool Scaled = false>
void sweep(const Pass& pass, const Pass& next, size_t offset, int bytes, float inverse_top,
           Partial* partials, int32_t* sums) {
    int32_t quad;
    memcpy(&quad, pass.values, sizeof quad);
    const Ints values = splat_ints(quad);
    const Ints scale[2] = {splat_ints(pass.scale), splat_ints(pass.scale << kHighShift)};
    const Partial start = start_partial(pass.start * (1 << Bits));
    const Ints carry = splat_ints(pass.shift);
    const uint8_t* const rows[4] = {pass.rows[0] + offset, pass.rows[1] + offset,
                                    pass.rows[2] + offset, pass.rows[3] + offset};
    const uint8_t* const thin_rows[4] = {pass.thin[0], pass.thin[1], pass.thin[2], pass.thin[3]};
    const uint8_t* scales = Scaled ? pass.scales + 4 * offset : nullptr;
    const auto step = [&](int at, auto size) __attribute__((always_inline)) {
        constexpr int kSize = size;
#pragma GCC unroll 4
        for (int part = 0; part < kSize; part += kStrip, partials += 4) {
            Ints quads[4];
            load_quads<kSize, false>(rows, at + part, quads);
            Partial held[4];
            if constexpr (Bits == 0) {
                for (int v = 0; v < 4; ++v)
                    held[v] = add_quads(First ? start : partials[v], quads[v], values);
            } else {
                Ints thin[4], codes[2];
                load_thin_quads<Bits, false>(thin_rows, offset + at + part, thin);
                for (int v = 0; v < 4; ++v) {
                    join<Bits>(quads[v], thin[v], codes);
                    held[v] = add_codes(First ? start : shifted(partials[v], carry), codes, values);
                }
            }
            if (!Last) {
                for (int v = 0; v < 4; ++v) partials[v] = held[v];
                continue;
            }
            put_in_order(held);
#pragma GCC unroll 4
            for (int v = 0; v < 4; ++v) {
                if (v * kLanes >= kSize) break;
                Ints narrow[2];
                split(held[v], narrow);
                for (int h = 0; h < 2; ++h) {
                    const ptrdiff_t c = 2 * ptrdiff_t(at) + column_of(part + v * kLanes) + 32 * h;
                    Floats factors = {};
                    if (Scaled) factors = load_factors(scales + 2 * c, inverse_top);
                    widen<Scaled>(narrow[h], scale[h], &factors, sums + c);
                }
            }
        }
    };
    walk_pass<Scaled>(pass, next, offset, bytes, step);
}

void nibble_axpy(const Pass* passes, int count, size_t offset, int columns, float inverse_top,
                 int32_t* sums) {
    Partial partials[kTile / 2 / kLanes];
    for (int p = 0; p < count; ++p) {
        const bool first = p == 0 || passes[p - 1].scale, last = passes[p].scale;
        auto variant = first ? sweep<true, true, 0, true> : sweep<false, true, 0, true>;
        if (!last || !passes[p].scales)
            with_bits(passes[p].thin_bits, [&](auto bits) {
                variant = first ? (last ? sweep<true, true, bits> : sweep<true, false, bits>)
                                : (last ? sweep<false, true, bits> : sweep<false, false, bits>);
            });
        variant(passes[p], passes[p + 1], offset, columns / 2, inverse_top, partials, sums);
    }
}

// One plane's share of a strip of columns.
struct Strip {
    Ints nibbles[kQuads][4];
};

// Fills in strips[s * kPlanes] for each strip s of the columns.
template <int Bits>
void unpack(const Plane& plane, size_t row_bytes, size_t offset, int columns, Strip* strips) {
    for (int q = 0; q < kQuads; ++q) {
        const uint8_t *rows[4] = {}, *thin_rows[4];
        for (int i = 0; i < 4; ++i) {
            const int r = 4 * q + i < plane.count ? 4 * q + i : 0;  // spare rows meet zeros
            if (plane.rows) rows[i] = plane.rows + r * row_bytes + offset;
            thin_rows[i] = plane.thin + r * plane.thin_bytes;
        }
        const auto step = [&](int at, auto size) __attribute__((always_inline)) {
            Strip* first = strips + 2 * at / kStrip * kPlanes;
            constexpr int kSize = size;
#pragma GCC unroll 4
            for (int part = 0; part < kSize; part += kStrip) {
                Ints quads[4] = {}, thin[4];
                if (Bits == 0 || plane.rows) load_quads<kSize, true>(rows, at + part, quads);
                if constexpr (Bits > 0)
                    load_thin_quads<Bits, true>(thin_rows, offset + at + part, thin);
                for (int v = 0; v < 4 && v * kLanes < kSize; ++v) {
                    Ints codes[2] = {low(quads[v]), high(quads[v])};
                    if constexpr (Bits > 0) join<Bits>(quads[v], thin[v], codes);
                    for (int h = 0; h < 2; ++h) {
                        const int c = column_of(part + v * kLanes) + 32 * h;
                        first[c / kStrip * kPlanes].nibbles[q][c % kStrip / kLanes] = codes[h];
                    }
                }
            }
        };
        walk(columns / 2, [](int) {}, step);
    }
}

// The same for a plane of whole codes.
void unpack_codes(const Plane& plane, const Patch& patch, Strip* strips) {
    for (int q = 0; q < kQuads; ++q) {
        alignas(64) uint8_t room[4][kBlock];
        const uint8_t* rows[4];
        for (int i = 0; i < 4; ++i) rows[i] = codes_of(plane, 4 * q + i, patch, room[i]);
        for (int s = 0; s < patch.columns / kStrip; ++s)
            load_quads<64, true>(rows, s * kStrip, strips[s * kPlanes].nibbles[q]);
    }
}

// A token's group, ready to broadcast.
struct Spread {
    int8_t values[kGroup];
    int32_t start, scale;
};

// One strip for a few tokens, whose sums stay in registers. Inlined, it runs out of them.
template <int Tokens, bool Scaled>
__attribute__((noinline)) void multiply(const Strip& strip, const Floats* factors,
                                        const Spread* spread, int32_t* sums, ptrdiff_t stride) {
    Ints narrow[Tokens][4];
    for (int t = 0; t < Tokens; ++t)
        for (int v = 0; v < 4; ++v) narrow[t][v] = splat_ints(spread[t].start);
    const auto add = [&](auto q) __attribute__((always_inline)) {
        Ints nibbles[4];
        for (int v = 0; v < 4; ++v) nibbles[v] = in_register(strip.nibbles[q][v]);
#pragma GCC unroll 8
        for (int t = 0; t < Tokens; ++t)
            for (int v = 0; v < 4; ++v)
                narrow[t][v] = add_products<q>(narrow[t][v], nibbles[v], spread[t].values);
    };
    add(Size<0>{}), add(Size<1>{}), add(Size<2>{}), add(Size<3>{});
    add(Size<4>{}), add(Size<5>{}), add(Size<6>{}), add(Size<7>{});
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t, sums += stride) {
        const Ints scale = splat_ints(spread[t].scale);
        for (int v = 0; v < 4; ++v)
            widen<Scaled>(narrow[t][v], scale, factors + v, sums + v * kLanes);
    }
}

template <bool Scaled>
void multiply_patch(const Patch& patch) {
    Strip strips[kBlock / kStrip * kPlanes];
    Floats factors[kPlanes][kBlock / kLanes];
    const Plane* const planes = patch.planes;
    const int count = patch.count, columns = patch.columns;
    for (int g = 0; g < count; ++g) {
        with_bits(planes[g].thin_bits, [&](auto bits) {
            if (planes[g].codes) return unpack_codes(planes[g], patch, strips + g);
            unpack<bits>(planes[g], patch.row_bytes, patch.first / 2, columns, strips + g);
        });
        for (int c = 0; Scaled && c < columns; c += kLanes)
            factors[g][c / kLanes] =
                load_factors(planes[g].scales + 2 * (patch.first + c), patch.inverse_top);
    }
    const int tiles = (patch.tokens + kTileTokens - 1) / kTileTokens;
    Fetcher fetcher(patch, tiles * count * columns / kStrip);
    in_tiles<kTileTokens>(patch.tokens, [&](int token, auto size) {
        Spread spread[kPlanes][size];
        for (int g = 0; g < count; ++g)
            for (int t = 0; t < size; ++t) {
                const Group& group =
                    patch.groups[(token + t) * patch.group_stride + planes[g].group];
                memcpy(spread[g][t].values, group.values, kGroup);
                spread[g][t].start = group.start * (planes[g].centre / 8);
                spread[g][t].scale = group.scale * planes[g].weight;
            }
        int32_t* sums = patch.sums + token * patch.sums_stride;
        for (int s = 0; s < columns / kStrip; ++s)
            for (int g = 0; g < count; ++g) {
                fetcher.step();
                multiply<size, Scaled>(strips[s * kPlanes + g], factors[g] + 4 * s, spread[g],
                                       sums + s * kStrip, patch.sums_stride);
            }
    });
}

void nibble_matmul(const Patch& patch) {
    (patch.planes->scales ? multiply_patch<true> : multiply_patch<false>)(patch);
}

void nibble_to_floats(const int32_t* sums, int columns, float* out) {
    for (int c = 0; c < columns; c += kLanes) store_floats(out + c, load_ints(sums + c));
}

void nibble_dot(const uint8_t* const* rows, int columns, const Operand& x, float* out) {
    Ints wide[4] = {};
    walk_rows(rows, columns / 2, [&](int at, auto size) __attribute__((always_inline)) {
        add_groups<size>(rows, at, x.groups + unsigned(at) / 16, wide);
    });
    uint32_t sums[4];  // of nibbles from 0 to 15, which may wrap; the centred ones cannot
    sum_each(wide, sums);
    for (int r = 0; r < 4; ++r) out[r] = float(int32_t(sums[r] - 8 * uint32_t(x.total)));
}

}  // namespace
}  // namespace hotcold
