// Attention for a few queries. A query's sums run in the order of dimensions and of positions,
// whichever queries are beside it.
#pragma once

#include "isa/unroll.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

// The Hadamard transform, orthonormal, in blocks of the largest power of two that divides `size`.
void mix_head(float* x, int size) {
    const int block = size & -size;
    const F32 scale = splat(1.0f / __builtin_sqrtf(float(block)));
    for (int i = 0; i < size; i += 8) store(x + i, hadamard8(load(x + i) * scale));
    for (int step = 8; step < block; step *= 2)
        for (int i = 0; i < size; i += 8)
            if (!(i & step)) {
                const F32 a = load(x + i), b = load(x + i + step);
                store(x + i, a + b), store(x + i + step, a - b);
            }
}

float store_bytes(const float* __restrict x, int size, int8_t* __restrict out, size_t out_stride) {
    int32_t bits = same_bits<int32_t>(1e-30f);  // compared as integers, NaN is the largest
    for (int i = 0; i < size; ++i) {
        const int32_t magnitude = same_bits<int32_t>(x[i]) & 0x7FFFFFFF;
        bits = magnitude > bits ? magnitude : bits;
    }
    const float peak = same_bits<float>(bits), inverse = 127.0f / peak;
    for (int i = 0; i < size; ++i)
        out[i * out_stride] = int8_t(same_bits<uint32_t>(x[i] * inverse + kRounder));
    return peak - peak + peak / 127.0f;  // an infinite scale could pass for a score of no weight
}

inline F32 load_cells(const uint16_t* p) { return load_halves(p); }
inline F32 load_cells(const int8_t* p) { return load_bytes(p); }

constexpr int kPageStreams = 4;

// A head's blocks in the order in which they are read: all keys, then all values.
template <class Cell>
struct Blocks {
    static constexpr bool kScaled = sizeof(Cell) == 1;
    const uint8_t *keys, *values;
    size_t stride;
    int pages, size;  // size: the cells in a block
    int last;         // nothing after this block is prefetched

    Blocks(const Pages& cache, int last_block)
        : keys(cache.keys),
          values(cache.values),
          stride(cache.stride),
          pages(cache.count),
          size(kPage * cache.head_dim),
          last(last_block) {}

    const Cell* cells(int block) const {
        block = block < last ? block : last;
        return reinterpret_cast<const Cell*>(block < pages ? keys + block * stride
                                                           : values + (block - pages) * stride);
    }
    const float* scales(int block) const {
        return reinterpret_cast<const float*>(cells(block) + size);
    }

    // A page's worth of x, times the block's scales if it has any.
    void scale(int block, const float* x, float* out) const {
        const float* by = scales(block);
        for (int i = 0; i < kPage; i += 8)
            store(out + i, kScaled ? load(x + i) * load(by + i) : load(x + i));
    }

    // Memory serves several streams faster than one. So while a block is read, a different quarter
    // of each of the next four is fetched.
    void look_ahead(int block, const Cell* (&ahead)[kPageStreams]) const {
        for (int s = 0; s < kPageStreams; ++s)
            ahead[s] = cells(block + kPageStreams - s) + s * (size / kPageStreams);
        if (kScaled)
            for (int i = 0; i < kPage; i += 16) __builtin_prefetch(scales(block + 2) + i);
    }
};

// For each query, sums = or += the rows of a block, each times its factor.
template <class Cell>
struct Product {
    // (rows / kPage, queries, kPage): at fixed distances, they need no register for each query.
    const float* factors;
    const Cell* cells;
    int rows, width;
    int end;  // of the columns that are summed
    bool add;
    float* sums[kQueries];
    const Cell* ahead[kPageStreams];  // as many cells are prefetched as are read
};

// `Vectors` vectors of columns from `first` on, whose sums stay in registers.
template <int Count, int Vectors, class Cell>
inline void accumulate(const Product<Cell>& product, ptrdiff_t first) {
    F32 held[Count][Vectors];
    for (int q = 0; q < Count; ++q)
        for (int v = 0; v < Vectors; ++v)
            held[q][v] = product.add ? load(product.sums[q] + first + 8 * v) : splat(0);
    // Rows between prefetches. A few queries wait for memory, so they ask for a line at a time.
    constexpr int run = Count > 3 ? kPage : 8 * Vectors * sizeof(Cell) > 32 ? 4 : 8;
    constexpr int share = run * 8 * Vectors / kPageStreams;
    const ptrdiff_t rows = product.rows, width = product.width;
    const Cell* cells = product.cells + first;
    ptrdiff_t fetched = first * rows / kPageStreams;
    for (ptrdiff_t row = 0; row < rows; row += run, fetched += share) {
        for (int i = 0; i < share; i += 64 / sizeof(Cell))
            for (const Cell* stream : product.ahead) __builtin_prefetch(stream + fetched + i);
        const float* factor = product.factors + row + (row & -kPage) * (Count - 1);
        const float* const end = factor + (rows - row < run ? rows - row : run);
#ifndef __clang__  // which would spill the sums
#pragma GCC unroll 2
#endif
        for (; factor != end; ++factor, cells += width) {
            // Whichever are fewer, vectors or factors, stay in registers beside the sums.
            if constexpr (Count > Vectors) {
                F32 x[Vectors];
                for (int v = 0; v < Vectors; ++v) x[v] = load_cells(cells + 8 * v);
                for (int q = 0; q < Count; ++q)
                    for (int v = 0; v < Vectors; ++v)
                        held[q][v] = mul_add(splat(factor[q * kPage]), x[v], held[q][v]);
            } else {
                for (int v = 0; v < Vectors; ++v) {
                    const F32 x = load_cells(cells + 8 * v);
                    for (int q = 0; q < Count; ++q)
                        held[q][v] = mul_add(splat(factor[q * kPage]), x, held[q][v]);
                }
            }
        }
    }
    for (int q = 0; q < Count; ++q)
        for (int v = 0; v < Vectors; ++v) store(product.sums[q] + first + 8 * v, held[q][v]);
}

// The columns from `first` on, in tiles of `Vectors` and then of halves of that.
template <int Count, int Vectors, class Cell>
__attribute__((noinline)) void multiply_block(const Product<Cell>& product, int first) {
    for (; first + 8 * Vectors <= product.end; first += 8 * Vectors)
        accumulate<Count, Vectors>(product, first);
    if constexpr (Vectors > 1) {
        if (first < product.end) multiply_block<Count, Vectors / 2>(product, first);
    }
}

inline float largest(const float* scores, int padded) {
    float peaks[8], peak = scores[0];
    for (float& lane : peaks) lane = peak;
    for (int i = 0; i < padded; i += 8)
#pragma GCC unroll 1
        for (int j = 0; j < 8; ++j) peaks[j] = scores[i + j] > peaks[j] ? scores[i + j] : peaks[j];
    for (float lane : peaks) peak = lane > peak ? lane : peak;
    return peak;
}

float exponentiate(float* scores, int first, int length, int padded, float cap, float sink) {
    if (cap != 0)
        for (int i = first; i < length; ++i)
            scores[i] = cap - 2 * cap / (exponential(2 * scores[i] / cap) + 1);
    for (int i = 0; i < first; ++i) scores[i] = scores[first];
    for (int i = length; i < padded; ++i) scores[i] = scores[first];
    float peak = largest(scores, padded);
    peak = sink > peak ? sink : peak;
    // The floor keeps products with values clear of subnormals, which are slow on some processors.
    for (int i = 0; i < padded; ++i) {
        const float gap = scores[i] - peak;
        scores[i] = exponential(gap < -60.0f ? -60.0f : gap);
    }
    for (int i = 0; i < first; ++i) scores[i] = 0;
    for (int i = length; i < padded; ++i) scores[i] = 0;
    F32 sums = splat(0);
    for (int i = 0; i < padded; i += 8) sums = sums + load(scores + i);
    return sum_lanes(sums) + (sink - peak < -60.0f ? 0.0f : exponential(sink - peak));
}

template <class Cell>
auto multiplier_for(int queries) {
    void (*multiply)(const Product<Cell>&, int) = nullptr;
    in_tiles<kQueries>(queries, [&](int, auto n) {
        // Up to twelve sums, and at most a cache line of a row.
        multiply = multiply_block<n, (n > 3 ? 2 : n > 1 ? 4 : int(8 / sizeof(Cell))), Cell>;
    });
    return multiply;
}

template <class Cell>
void score(const Queries& queries, const Pages& pages, int first, int end, float* factors) {
    const int count = queries.count, head_dim = pages.head_dim;
    // Whoever scores all pages goes on to their values.
    const bool whole = first == 0 && end == pages.count;
    const Blocks<Cell> blocks(pages, whole ? 2 * end - 1 : end - 1);
    const auto multiply = multiplier_for<Cell>(count);
    for (int q = 0; q < count; ++q)
        for (int i = 0; i < head_dim; i += 8)
            store(factors + (i / kPage * count + q) * kPage + i % kPage,
                  load(queries.vectors[q] + i));
    Product<Cell> product = {factors, nullptr, head_dim, kPage, kPage, false, {}, {}};
    for (int page = first; page < end; ++page) {
        product.cells = blocks.cells(page);
        blocks.look_ahead(page, product.ahead);
        for (int q = 0; q < count; ++q) product.sums[q] = queries.scores[q] + page * kPage;
        multiply(product, 0);
        for (int q = 0; blocks.kScaled && q < count; ++q)
            blocks.scale(page, product.sums[q], product.sums[q]);
    }
}

template <class Cell>
void weigh(const Queries& queries, const Pages& pages, int length, int first, int end,
           float* factors) {
    const int count = queries.count, head_dim = pages.head_dim;
    const Blocks<Cell> blocks(pages, 2 * pages.count - 1);
    const auto multiply = multiplier_for<Cell>(count);
    Product<Cell> product = {factors, nullptr, kPage, head_dim, end, false, {}, {}};
    for (int q = 0; q < count; ++q) product.sums[q] = queries.outputs[q];
    for (int at = 0, block = pages.count; at < length; at += kPage, ++block) {
        product.cells = blocks.cells(block), product.add = at > 0;
        // The rest of the last page may hold anything, NaN included.
        product.rows = length - at < kPage ? length - at : kPage;
        blocks.look_ahead(block, product.ahead);
        if (end - first < head_dim) {
            // Other channels are for other threads, so fetch only these, and aim the streams at
            // what is in the cache already.
            for (const Cell*& stream : product.ahead)
                stream = reinterpret_cast<const Cell*>(factors);
            const Cell* next = blocks.cells(block + 2);
            for (int r = 0; r < kPage; ++r)
                for (int c = first; c < end; c += 64 / sizeof(Cell))
                    __builtin_prefetch(next + r * head_dim + c);
        }
        for (int q = 0; q < count; ++q)
            blocks.scale(block, queries.scores[q] + at, factors + q * kPage);
        multiply(product, first);
    }
    for (int q = 0; q < count; ++q) {
        const F32 inverse = splat(1.0f / queries.totals[q]);
        for (int i = first; i < end; i += 8)
            store(queries.outputs[q] + i, load(queries.outputs[q] + i) * inverse);
    }
}

}  // namespace
}  // namespace hotcold
