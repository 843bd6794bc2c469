// Products with vectors that lie anywhere, each in one piece. A sum runs in the order of dimensions
// or of vectors, whichever queries and vectors are beside it.
#pragma once

#include "isa/attend.h"

namespace hotcold {
namespace {

constexpr int kTileQueries = 4, kTileWidth = 3;  // twelve sums, which stay in registers
constexpr int kWeighed = 32;                     // vectors in one pass over the sums

template <class Cell>
inline const Cell* cells_of(const Scattered& vectors, int v) {
    return reinterpret_cast<const Cell*>(vectors.starts[v] + vectors.offset);
}

template <class Cell>
inline float scale_of(const Scattered& vectors, int v) {
    float scale = 1;
    if (sizeof(Cell) == 1) __builtin_memcpy(&scale, cells_of<Cell>(vectors, v) + vectors.size, 4);
    return scale;
}

template <class Cell, int Count, int Width>
inline void dot_tile(const Scattered& vectors, int first, const float* x, size_t x_stride, bool add,
                     float* out, size_t out_stride) {
    const Cell* cells[Width];
    F32 sums[Count][Width];
    for (int v = 0; v < Width; ++v) {
        cells[v] = cells_of<Cell>(vectors, first + v);
        for (int q = 0; q < Count; ++q) sums[q][v] = splat(0);
    }
    for (ptrdiff_t i = 0; i < vectors.size; i += 8) {
        F32 values[Width];
        for (int v = 0; v < Width; ++v) values[v] = load_cells(cells[v] + i);
        for (int q = 0; q < Count; ++q) {
            const F32 query = load(x + q * x_stride + i);
            for (int v = 0; v < Width; ++v) sums[q][v] = mul_add(query, values[v], sums[q][v]);
        }
    }
    // A loop would be too long to be unrolled, and the sums would then lie in memory throughout.
    each_of<Count * Width>([&](auto index) {
        constexpr int q = index / Width, v = index % Width;
        const float sum = sum_lanes(sums[q][v]) * scale_of<Cell>(vectors, first + v);
        float& to = out[q * out_stride + first + v];
        to = add ? to + sum : sum;
    });
}

template <class Cell>
void scattered_dot(const Scattered& vectors, const float* x, size_t x_stride, int count, bool add,
                   float* out, size_t out_stride) {
    in_tiles<kTileQueries>(count, [&](int q, auto queries) {
        using Count = decltype(queries);
        in_tiles<kTileWidth>(vectors.count, [&](int first, auto width) {
            const int ahead = first + 2 * kTileWidth;  // later queries find them in the cache
            for (int v = ahead; q == 0 && v < ahead + width && v < vectors.count; ++v)
                for (int i = 0; i < vectors.size; i += 64 / sizeof(Cell))
                    __builtin_prefetch(cells_of<Cell>(vectors, v) + i);
            dot_tile<Cell, Count{}, width>(vectors, first, x + q * x_stride, x_stride, add,
                                           out + q * out_stride, out_stride);
        });
    });
}

// Up to kWeighed vectors, with a factor for each query.
template <class Cell>
struct Weighing {
    const Cell *cells[kWeighed], *ahead[kWeighed];
    float factors[kWeighed][kTileQueries];
    int count;
    bool add;
};

template <class Cell, int Count, int Width>
inline void sum_tile(const Weighing<Cell>& block, ptrdiff_t column, float* out, size_t out_stride) {
    F32 sums[Count][Width];
    for (int q = 0; q < Count; ++q)
        for (int w = 0; w < Width; ++w)
            sums[q][w] = block.add ? load(out + q * out_stride + column + 8 * w) : splat(0);
    for (int v = 0; v < block.count; ++v) {
        __builtin_prefetch(block.ahead[v] + column);
        F32 values[Width];
        for (int w = 0; w < Width; ++w) values[w] = load_cells(block.cells[v] + column + 8 * w);
        for (int q = 0; q < Count; ++q)
            for (int w = 0; w < Width; ++w)
                sums[q][w] = mul_add(splat(block.factors[v][q]), values[w], sums[q][w]);
    }
    for (int q = 0; q < Count; ++q)
        for (int w = 0; w < Width; ++w) store(out + q * out_stride + column + 8 * w, sums[q][w]);
}

template <class Cell>
void scattered_sum(const Scattered& vectors, const float* x, size_t x_stride, int count, float* out,
                   size_t out_stride) {
    Weighing<Cell> block;
    for (int first = 0; first < vectors.count; first += kWeighed) {
        block.count = vectors.count - first < kWeighed ? vectors.count - first : kWeighed;
        block.add = first > 0;
        for (int v = 0; v < block.count; ++v) {
            const int next = first + v + kWeighed;
            block.cells[v] = cells_of<Cell>(vectors, first + v);
            block.ahead[v] = next < vectors.count ? cells_of<Cell>(vectors, next) : block.cells[v];
        }
        in_tiles<kTileQueries>(count, [&](int q, auto queries) {
            using Count = decltype(queries);
            for (int v = 0; v < block.count; ++v)
                for (int i = 0; i < queries; ++i)
                    block.factors[v][i] =
                        x[(q + i) * x_stride + first + v] * scale_of<Cell>(vectors, first + v);
            in_tiles<kTileWidth>(vectors.size / 8, [&](int column, auto width) {
                sum_tile<Cell, Count{}, width>(block, 8 * column, out + q * out_stride, out_stride);
            });
        });
    }
}

Softened soften(float* scores, int length) {
    const int padded = (length + 7) & -8;
    for (int i = length; i < padded; ++i) scores[i] = scores[0];
    const float peak = largest(scores, padded);
    return {peak, exponentiate(scores, 0, length, padded, 0, -__builtin_inff())};
}

}  // namespace
}  // namespace hotcold
