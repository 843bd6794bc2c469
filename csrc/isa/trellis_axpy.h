// A weighted sum of trellis rows, four at a time, for up to kSweeping tokens that share the
// decoding.
//
// The instruction set's own header comes first. A sweep takes a run's streams in `kParts` parts.
// One part of four rows fills `kWays` vectors of `WayBytes`, which `load_way` gives. Each lane is
// decoded by itself, so they may hold their bytes in any order. `add_way` adds one times its
// `Factors` to a part's int16 sums, a `Narrow`, and `widen_part` adds those to the int32 sums in
// the table's order.
#pragma once

#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

constexpr int kBlockParts = kBlockSteps * kParts;

// Prefetches the passes' blocks in the order in which they will be summed. A short row is over
// before its first line could arrive, so this runs ahead through as many passes as it takes.
struct BlockFetcher {
    const TrellisPass *pass, *last;
    int first, blocks;  // of each row
    int left = blocks;
    size_t at = size_t(first) * kStreams * pass->bits;

    template <int Bits>
    __attribute__((always_inline)) void fetch() {
        for (const uint8_t* row : pass->rows)
            for (int line = 0; line < kStreams * Bits; line += 64)
                __builtin_prefetch(row + at + line);
        at += kStreams * Bits;  // where the width changes, the rest of one pass is a little off
        if (--left > 0) return;
        pass += pass < last;
        left = blocks, at = size_t(first) * kStreams * pass->bits;
    }
};

// Moves some parts of the int16 sums, (parts, Tokens), to the int32 ones.
template <int Tokens>
inline void widen_parts(const TrellisPass& pass, int parts, Narrow* narrow, int32_t* sums,
                        size_t sums_stride) {
    for (int t = 0; t < Tokens; ++t, ++narrow, sums += sums_stride) {
        const int16_t start = pass.starts[t], scale = pass.scales[t];
#pragma GCC unroll 2
        for (int i = 0; i < parts; ++i) {
            widen_part(narrow[i * Tokens], start, scale, sums + i * (kStreams / kParts));
            narrow[i * Tokens] = Narrow{};
            // The rows since the last widening may have pushed the sums out of the L2 cache.
            __builtin_prefetch(sums + i * (kStreams / kParts) + kBlock);
            if (kParts == 1) __builtin_prefetch(sums + i * kStreams + kBlock + 16);
        }
    }
}

// narrow is (columns / kStreams, kParts, Tokens), for whole blocks.
template <int Bits, int Tokens>
__attribute__((noinline)) void trellis_sweep(const TrellisPass& pass, int first, int end,
                                             BlockFetcher& fetcher, Narrow* __restrict narrow,
                                             int32_t* wide, size_t wide_stride) {
    const bool widens = pass.widens;
    Factors factors[Tokens][kWays];
    for (int t = 0; t < Tokens; ++t)
        for (int way = 0; way < kWays; ++way) factors[t][way] = factors_of(pass.values[t], way);
    const auto add_block = [&](auto rows, size_t at, size_t next,
                               int column) __attribute__((always_inline)) {
        fetcher.fetch<Bits>();
        each_of<kParts>([&](auto part) __attribute__((always_inline)) {
            // Without this the compiler spills the last part's runs, to save loading them again.
            asm("" : "+r"(at), "+r"(next));
            Decoder<Bits, WayBytes> decoders[kWays];
            each_of<kBlockSteps>([&](auto step) __attribute__((always_inline)) {
                WayBytes codes[kWays];
                each_of<kWays>([&](auto way) __attribute__((always_inline)) {
                    codes[way] = decoders[way].template codes<step>([&](int k) {
                        return load_way(rows, way, run_at<Bits>(at, next, k), part);
                    });
                });
                Narrow* sums = narrow + (step * kParts + part) * Tokens;
                each_of<Tokens>([&](auto t) __attribute__((always_inline)) {
                    Narrow sum = sums[t];
                    each_of<kWays>([&](auto way) __attribute__((always_inline)) {
                        sum = add_way(sum, codes[way], factors[t][way]);
                    });
                    sums[t] = sum;
                });
            });
        });
        // Block by block, while those sums are in the L1 cache and the next rows are on their way.
        if (widens) {
            const int columns = end - column < kBlock ? end - column : kBlock;
            widen_parts<Tokens>(pass, columns / kStreams * kParts, narrow, wide + column,
                                wide_stride);
        }
        narrow += kBlockParts * Tokens;
    };
    each_block<Bits, 4>(pass.rows, pass.row_bytes, first, end, add_block);
}

template <int Tokens>
void sum_passes(const TrellisPass* passes, int count, int first, int end, void* room, int32_t* sums,
                size_t sums_stride) {
    Narrow* narrow = static_cast<Narrow*>(room);
    const int blocks = (end - first + kBlock - 1) / kBlock;
    BlockFetcher fetcher = {passes, passes + count - 1, first / kBlock, blocks};
    for (int i = 0; i < kBlocksAhead; ++i) fetcher.fetch<5>();
    memset(room, 0, blocks * kBlockParts * Tokens * sizeof *narrow);
    for (const TrellisPass* pass = passes; pass < passes + count; ++pass)
        with_trellis(pass->bits, [&](auto bits) {
            trellis_sweep<bits, Tokens>(*pass, first, end, fetcher, narrow, sums, sums_stride);
        });
}

void trellis_axpy(const TrellisPass* passes, int count, int first, int end, int tokens, void* room,
                  int32_t* sums, size_t sums_stride) {
    in_tiles<kSweeping>(tokens, [&](int, auto size) {
        sum_passes<size>(passes, count, first, end, room, sums, sums_stride);
    });
}

}  // namespace
}  // namespace hotcold
