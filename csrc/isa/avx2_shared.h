// AVX2: a few tokens that share their sweeps. Each row's nibbles are unpacked once for up to four
// tokens. Every token reads the thin bits of different rows, so it adds those by itself. If the
// tokens read most of a plane's, they are unpacked with the nibbles, and each token takes off the
// rest.
#pragma once

#include "isa/avx2.h"

namespace hotcold {
namespace {

// Bytes by which rows move from the L2 cache to the nearest before they are read.
constexpr int kNear = 256, kThinNear = 128;

// Bit r is set if row r's multiplier is not zero.
inline uint32_t rows_used(const Group& group) {
    return ~uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(load_ints(group.values), Ints{})));
}

// Lists the set bits, and pads the list with its first to a multiple of four. Returns how many.
inline int list_bits(uint32_t bits, uint8_t* list) {
    int count = 0;
    for (; bits; bits &= bits - 1) list[count++] = uint8_t(__builtin_ctz(bits));
    for (int i = count; i % 4; ++i) list[i] = list[0];
    return count;
}

// Two multipliers, as `add_products` wants them in every lane.
inline int32_t pair_of(int8_t first, int8_t second) {
    return int32_t((uint8_t(first) | uint32_t(uint8_t(second)) << 8) * 0x10001u);
}

// The arguments that stay the same from plane to plane.
struct Shared {
    size_t row_bytes, offset;
    int columns;
    const Group* groups;
    size_t group_stride;
    int tokens;

    const Group& group(int token, int index) const { return groups[token * group_stride + index]; }
};

// A plane's rows that any token reads, from the first column on.
struct Union {
    Union() = default;
    Union(const Plane& plane, const Shared& all) {
        uint32_t used = 0, fine = 0;
        int saved = 0;  // by joining, in thin rows times tokens
        for (int t = 0; t < all.tokens; ++t) {
            const uint32_t own = rows_used(all.group(t, plane.group));
            const uint32_t own_fine =
                plane.thin_bits ? rows_used(all.group(t, plane.low_group)) : 0;
            used |= own, fine |= own_fine;
            saved += __builtin_popcount(own_fine) - __builtin_popcount(own & ~own_fine);
        }
        // A few unused rows add no pass, and with them the multipliers are in order already.
        if (plane.count == kGroup && __builtin_popcount(used) > kGroup - 4) used = ~0u;
        count = list_bits(used, numbers);
        for (int i = 0; i < 4 * passes(); ++i)
            rows[i] = plane.rows + numbers[i] * all.row_bytes + all.offset;

        // Joining a row costs about as much as one token's adding it.
        joined = saved > count * ((all.tokens + kSharing - 1) / kSharing);
        uint8_t list[kGroup];
        thin_count = list_bits(joined ? used : fine, list);
        thin_bytes = all.columns * plane.thin_bits / 8;
        const size_t first = thin_byte(all.offset, plane.thin_bits);
        for (int i = 0; i < (thin_count + 3) / 4 * 4; ++i)
            thin[i] = plane.thin + list[i] * plane.thin_bytes + first;
    }

    int passes() const { return (count + 3) / 4; }

    int count = 0, thin_count = 0, thin_bytes = 0;
    bool joined = false;  // then each row's thin bits are at its own index
    uint8_t numbers[kGroup];
    const uint8_t *rows[kGroup], *thin[kGroup];
};

// Rows `first` to `first + 3` of a union, for all tokens. narrow is (columns / 64, Tokens, 4). The
// same places of the union `ahead` are fetched into the L2 cache. The wait for even that cache is
// too long to hide, so lines move on to the nearest a little early, and at the end those `after`.
template <int Tokens, bool First, int Bits>
__attribute__((noinline)) void shared_pass(const Union& now, const Union& ahead, int first,
                                           const uint8_t* const* after, int bytes,
                                           const Spread* __restrict spread,
                                           Ints* __restrict narrow) {
    const uint8_t *rows[4], *thin[4] = {}, *near[4], *far[4], *far_thin[4] = {};
    for (int r = 0; r < 4; ++r) {
        rows[r] = now.rows[first + r], far[r] = ahead.rows[first + r];
        near[r] = rows[r] + kNear;
        if (Bits)
            thin[r] = now.thin[first + r],
            far_thin[r] = (ahead.joined ? ahead : now).thin[first + r];
    }
    const int32_t* pairs = spread->pairs + first / 2;
    constexpr int kStride = sizeof(Spread) / sizeof(int32_t);
    const ptrdiff_t turn = bytes > kNear ? (bytes - kNear) & -(kBlock / 2) : 0;
    for (ptrdiff_t j = 0; j < bytes; j += kBlock / 2) {
        const ptrdiff_t low = size_t(j) * Bits / 4;
        if (j == turn)
            for (int r = 0; r < 4; ++r) near[r] = after[r] - turn;
        each_step(bytes - j, [&](auto step) __attribute__((always_inline)) {
            for (int r = step % 2 * 2; r < step % 2 * 2 + 2; ++r) {
                __builtin_prefetch(near[r] + j + step / 2 * 64);
                fetch_far(far[r] + j + step / 2 * 64);
            }
            if (Bits)
                __builtin_prefetch(thin[step] + low + kThinNear), fetch_far(far_thin[step] + low);
            Ints front[4], back[4];
            interleave<Bits, step>(rows[0] + j, rows[1] + j, thin[0] + low, thin[1] + low, front);
            interleave<Bits, step>(rows[2] + j, rows[3] + j, thin[2] + low, thin[3] + low, back);
#pragma GCC unroll 4
            for (int t = 0; t < Tokens; ++t, narrow += 4) {
                const int32_t* own = pairs + t * kStride;
                const Ints ab = _mm256_set1_epi32(own[0]), cd = _mm256_set1_epi32(own[1]);
#pragma GCC unroll 4
                for (int v = 0; v < 4; ++v) {
                    const Ints before = First ? _mm256_set1_epi32(own[kPairs]) : narrow[v];
                    narrow[v] = add_products(add_products(before, front[v], ab), back[v], cd);
                }
                asm("" : "+r"(pairs));  // broadcasts are free, but held in registers they spill
            }
        });
    }
}

// Two rows of thin bits and their multipliers.
struct ThinPair {
    const uint8_t *first, *second;
    int32_t values;
};

// Prefetches the thin rows of a union, some lines at a time.
struct ThinFetcher {
    const Union& rows;
    int lines;  // at a time
    int row = 0, at = 0;

    __attribute__((always_inline)) void fetch() {
        for (int i = 0; i < lines && row < rows.thin_count; ++i) {
            fetch_far(rows.thin[row] + at);
            if ((at += 64) >= rows.thin_bytes) at = 0, ++row;
        }
    }
};

// Moves one token's int16 sums up by `place` bits, adds its thin pairs, and widens them, 128
// columns at a time. A field is masked where it lies, and its sum is moved down once at the end.
template <int Bits>
__attribute__((noinline)) void finish_token(const ThinPair* pairs, int count, int columns,
                                            const Ints* narrow, int narrow_stride, int place,
                                            Scale scale, ThinFetcher& fetcher, int32_t* sums) {
    constexpr int kMask = (1 << Bits) - 1;
    for (ptrdiff_t c = 0; c < columns; c += 128) {
        fetcher.fetch();
        Ints thin[4][2] = {};  // by field, then by half
        const ptrdiff_t at = thin_byte(c / 2, Bits);
        const __m128i shift = _mm_cvtsi32_si128(thin_shift(c / 2, Bits));
        for (const ThinPair* pair = pairs; Bits && pair < pairs + count; ++pair) {
            __builtin_prefetch((c & 128 ? pair->first : pair->second) + at + kThinNear);
            const Ints a = load_ints(pair->first + at), b = load_ints(pair->second + at);
            const Ints values = _mm256_set1_epi32(pair->values);
#pragma GCC unroll 2
            for (int half = 0; half < 2; ++half) {
                Ints x = half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
                if (Bits == 1) x = _mm256_srl_epi16(x, shift);
#pragma GCC unroll 4
                for (int field = 0; field < 4; ++field) {
                    if (Bits == 2 && field == 2) x = moved<-4>(x);
                    const Ints bits = masked(x, kMask << field * Bits % 4);
                    thin[field][half] = add_products(thin[field][half], bits, values);
                    asm("" : "+x"(thin[field][half]));
                }
            }
        }
#pragma GCC unroll 4
        for (int field = 0; field < 4; ++field) {
            if (field == 2 && c + 64 == columns) return;
#pragma GCC unroll 2
            for (int half = 0; half < 2; ++half) {
                Ints sum = narrow[field % 2 * 2 + half];
                if (Bits)
                    sum = _mm256_add_epi16(_mm256_sll_epi16(sum, _mm_cvtsi32_si128(place)),
                                           _mm256_srai_epi16(thin[field][half], field * Bits % 4));
                widen<false>(sum, scale, nullptr, sums + c + 32 * field + 16 * half);
            }
            if (field % 2) narrow += narrow_stride;
        }
    }
}

// Lists the thin rows that one token adds, or if they were joined, takes off. Returns how many
// pairs.
inline int list_pairs(const Plane& plane, bool joined, const Shared& all, int token,
                      ThinPair* pairs) {
    Group group = all.group(token, plane.low_group);
    if (joined)
        store_ints(group.values, _mm256_sub_epi8(load_ints(group.values),
                                                 load_ints(all.group(token, plane.group).values)));
    uint8_t list[kGroup];
    const int count = list_bits(rows_used(group), list);
    const uint8_t* first = plane.thin + thin_byte(all.offset, plane.thin_bits);
    for (int i = 0; i < count; i += 2) {
        const int8_t second = i + 1 < count ? group.values[list[i + 1]] : 0;
        pairs[i / 2] = {first + list[i] * plane.thin_bytes, first + list[i + 1] * plane.thin_bytes,
                        pair_of(group.values[list[i]], second)};
    }
    return (count + 1) / 2;
}

// One plane for `Tokens` tokens from `first` on, while the rows of `next` are prefetched.
template <int Tokens>
void share_plane(const Plane& plane, const Union& now, const Union& next, const Shared& all,
                 int first, Ints* narrow, int32_t* sums, size_t sums_stride) {
    const int joined_bits = now.joined ? plane.thin_bits : 0;
    Spread spread[Tokens];
    for (int t = 0; t < Tokens; ++t) {
        const Group& own = all.group(first + t, plane.group);
        Group listed = own;
        if (now.count < kGroup) {
            store_ints(listed.values, Ints{});
            for (int i = 0; i < now.count; ++i) listed.values[i] = own.values[now.numbers[i]];
        }
        spread[t].set(listed, joined_bits, plane.weight);
    }
    for (int r = 0; r < now.count; r += 4) {
        const auto* after = r + 4 < now.count ? now.rows + r + 4 : (next.count ? next : now).rows;
        with_bits(joined_bits, [&](auto bits) {
            const auto pass =
                r == 0 ? shared_pass<Tokens, true, bits> : shared_pass<Tokens, false, bits>;
            pass(now, r < next.count ? next : now, r, after, all.columns / 2, spread, narrow);
        });
    }
    const int strips = Tokens * ((all.columns + 127) / 128);
    const int lines = next.thin_count * ((next.thin_bytes + 63) / 64);
    ThinFetcher fetcher = {next, now.joined && next.joined ? 0 : lines / strips + 1};
    for (int t = 0; t < Tokens; ++t) {
        ThinPair pairs[kPairs];
        const int count =
            plane.thin_bits ? list_pairs(plane, now.joined, all, first + t, pairs) : 0;
        with_bits(plane.thin_bits, [&](auto bits) {
            finish_token<bits>(pairs, count, all.columns, narrow + 4 * t, 4 * Tokens,
                               bits - joined_bits, spread[t].scale, fetcher,
                               sums + (first + t) * sums_stride);
        });
    }
}

void nibble_shared_axpy(const Plane* planes, int count, size_t row_bytes, size_t offset,
                        int columns, const Group* groups, size_t group_stride, int tokens,
                        int32_t* sums, size_t sums_stride) {
    const Shared all = {row_bytes, offset, columns, groups, group_stride, tokens};
    Ints narrow[kSharedTile / 16 * kSharing];
    Union unions[2] = {Union(planes[0], all), Union()};
    for (int p = 0; p < count; ++p) {
        const Union& rows = unions[p % 2];
        Union& next = unions[1 - p % 2];
        next = p + 1 < count ? Union(planes[p + 1], all) : Union();
        if (rows.count == 0) continue;
        in_tiles<kSharing>(tokens, [&](int first, auto size) {
            share_plane<size>(planes[p], rows, next, all, first, narrow, sums, sums_stride);
        });
    }
}

}  // namespace
}  // namespace hotcold
