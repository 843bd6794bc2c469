// The operators: each divides its work among the pool's threads and calls the kernels.
// They trust their arguments, which the bindings check.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels.h"
#include "pool.h"
#include "stopwatch.h"

namespace hotcold {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

struct Range {
    int first, size;

    int end() const { return first + size; }
};

// Rows are cut into Hadamard blocks of 256 while they fit, then 128, then 64.
constexpr int block_size(int left) { return left >= kBlock ? kBlock : left >= 128 ? 128 : 64; }

enum class Format { f16, q4_0, q4_0_t, rotated, mxfp4_t };

// Of a row with so many bits for each column: whole runs of 32 bytes.
constexpr size_t plane_bytes(int columns, int bits) {
    return 32 * size_t(ceil_div(columns * bits, 256));
}

// The first `even` rows have even levels: `wide` of 8 bits, `six` of 6, `five` of 5, and the others
// of 4. Trellis rows of 5, 4, 3 and 2 bits follow.
struct Widths {
    int wide, six, five, even;
    int trellis_ends[4];  // the row after those of each width

    int refined() const { return wide + six + five; }
    int refined_groups() const { return ceil_div(refined(), kGroup); }
    int even_groups() const { return ceil_div(even, kGroup); }
    // Of row r, below its high 4.
    int low_bits(int r) const { return r < wide ? 4 : r < wide + six ? 2 : r < refined() ? 1 : 0; }
    // Of row r, or 0 if it has even levels.
    int trellis_bits(int r) const {
        for (int index = 0; r >= even && index < 4; ++index)
            if (r < trellis_ends[index]) return 5 - index;
        return 0;
    }
    // The group after the last that shares a scale with group g, which has trellis rows.
    int span_end(int g) const {
        const int width_end = ceil_div(trellis_rows(trellis_bits(g * kGroup)).end(), kGroup);
        return std::min(round_up(g + 1, kSpan), width_end);
    }
    Range trellis_rows(int bits) const {
        const int first = bits == 5 ? even : trellis_ends[4 - bits];
        return {first, trellis_ends[5 - bits] - first};
    }
};

// A view of a stored matrix; docs/format.md describes it.
struct Rows : Widths {
    Format format;
    int count;
    int length;
    int padded;  // columns stored
    size_t row_bytes;
    const uint8_t* data;
    const uint8_t *thin6, *thin5;
    const uint8_t* trellis[4];  // the rows of 5, 4, 3 and 2 bits
    const float* scales;        // (count), rotated only
    const float* columns;       // (padded), rotated and MXFP4 only
    float top;                  // the largest of Q4_0's scales

    const uint8_t* row(int r) const { return data + r * row_bytes; }
    int groups() const { return ceil_div(count, kGroup); }
    size_t plane_bytes(int bits) const { return hotcold::plane_bytes(padded, bits); }
    // A refined row's low bits, and their size.
    size_t low_bytes(int r) const { return plane_bytes(low_bits(r)); }
    const uint8_t* low_row(int r) const {
        if (r < wide) return row(even + r);
        if (r < wide + six) return thin6 + (r - wide) * plane_bytes(2);
        return thin5 + (r - wide - six) * plane_bytes(1);
    }
    const uint8_t* trellis_row(int r) const {
        int index = 0;
        while (index < 3 && r >= trellis_ends[index]) ++index;
        return trellis[index] + (r - trellis_rows(5 - index).first) * plane_bytes(5 - index);
    }
    bool nibbles() const { return format != Format::f16 && format != Format::q4_0; }
    // The room that a group's scales take after the last row, in rows.
    int scale_rows() const {
        return format == Format::q4_0_t ? 4 : format == Format::mxfp4_t ? 2 : 0;
    }
    const NibbleKernels& integers(const Kernels& kernels) const {
        return format == Format::mxfp4_t ? kernels.mxfp4 : kernels.nibbles;
    }
    float inverse_top() const { return top > 0 ? 1.0f / top : 0.0f; }
    const FloatKernels& floats(const Kernels& kernels) const {
        return format == Format::f16 ? kernels.f16 : kernels.q4_0;
    }
};

// Which input feeds each row of a matrix, and when it is worth reading.
struct Selector {
    const int32_t* order;  // these three: (rows)
    const float* centre;
    const float* norms;
    float threshold;
    float limit;         // a token that would skip more than this share of the rows skips none
    const bool* sparse;  // (tokens): whether the thresholds apply
    float fine = 0;      // below this, only a row's high 4 bits are read
    const float* weights = nullptr;  // (tokens): the router's, in an expert

    float threshold_of(int token) const { return weights ? threshold / weights[token] : threshold; }
    float fine_of(int token) const { return weights ? fine / weights[token] : fine; }
};

// Asks for all of an array's cache lines at once. Read one after another, lines that are in
// memory or in another core's cache each cost a full wait.
template <class T>
void fetch(const T* first, size_t count) {
    for (size_t at = 0; first && at < count * sizeof(T); at += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(first) + at);
}

// Memory that is kept between calls, aligned to a cache line and never cleared.
template <class T>
class Scratch {
public:
    T* get(size_t count) {
        const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
        if (lines > lines_) memory_.reset(new Line[lines]), lines_ = lines;
        return reinterpret_cast<T*>(memory_.get());
    }

private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> memory_;
    size_t lines_ = 0;
};

// What turns one token's integer sums back into floats: (sum + half) * unit.
struct Scaling {
    float unit;
    int32_t total;  // of value * scale * weight; nibbles stand for -7.5 to 7.5, not -8 to 7
};

// They give the same bits, and chooser.h picks one.
enum class Method {
    automatic,
    sparse,  // each token reads the rows that it selects
    dense,   // all rows, once for all tokens
    shared   // the trellis rows that any token selects, once for a few tokens
};

// A pool, its kernels and its scratch. Hold `mutex` around any use.
struct Cpu {
    Cpu(int threads, const Kernels& table) : pool(threads), kernels(table) {}

    Pool pool;
    const Kernels& kernels;
    std::mutex mutex;
    std::atomic<Method> method{Method::automatic};  // for `project` and `dot`
    Scratch<float> inputs, peaks, partial;
    Scratch<Group> groups;
    Scratch<int8_t> flags;
    Scratch<bool> chosen;  // a program's flags, as an operator takes them
    Scratch<uint8_t> nibbles;
    Scratch<Scaling> scalings;
    Scratch<int16_t> narrow_sums;
    Scratch<int32_t> sums;
    Scratch<float> expert_inputs, expert_values, expert_outputs;
    // One a thread, each with no threads of its own: a task can call operators on its thread's.
    std::vector<std::unique_ptr<Cpu>> lanes;
    // Running totals, each token counted by itself.
    std::atomic<int64_t> weights_skipped{0}, bytes_read{0};
    StageTime stage_times[std::size(kStageNames)];
};

struct Timed : Stopwatch {
    Timed(Cpu& cpu, Stage stage) : Stopwatch(cpu.pool, cpu.stage_times[int(stage)]) {}
};

// The most that a token's planes may weigh together, which keeps its sums within an int32.
constexpr int kMostWeight = 60000;

// out (tokens, length) = or += bias + the sum of rows, each times its input in x (tokens, count).
// Rows whose multiplier is zero are not read. selector and bias may be null.
void weighted_sum(Cpu& cpu, const Rows& rows, const Selector* selector, const float* bias,
                  const float* x, int tokens, Method method, bool add, float* out);

// out (tokens, count) = each selected row times x (tokens, length) + bias, and 0 for the others.
// selected is (tokens, count), or null for all. bias may be null.
void dot(Cpu& cpu, const Rows& rows, const float* bias, const float* x, int tokens,
         const bool* selected, Method method, float* out);

// out (count, length) = the rotated rows that `which` numbers, with the bits of NumPy's decoding.
void look_up(Cpu& cpu, const Rows& rows, const int* which, int count, float* out);

// Encodes `values`, (count, columns), as trellis rows and their scales. `columns` is a multiple of
// 64. A row with a value that is not finite gets the scale NaN.
void encode_trellis(Cpu& cpu, int bits, const float* values, int count, int columns, uint8_t* rows,
                    float* scales);

struct Heads {
    int queries, keys, size;
    const float* frequencies;  // (size / 2)
    int window;                // the most positions that a query sees
    float cap;
    // A query at position p is multiplied by 1 + growth * ln(1 + floor(p / growth_span)).
    float growth = 0;
    int growth_span = 1;
    const float* sinks = nullptr;  // (queries): a score that takes its share, but has no value
    bool borrows = false;  // another layer has filled the cache, and the input has only queries
};

// One layer's keys and values of one sequence: (pages, key heads, 2) blocks, as in Pages.
struct Cache {
    uint8_t* data;
    bool bytes;  // int8 cells of Hadamard-transformed heads, and not float16

    // Of one position's key or value, with its scale.
    size_t head_bytes(int size) const { return bytes ? size + sizeof(float) : size_t(2) * size; }
};

// Causal attention for `tokens` new tokens of one sequence, from position `start`. Stores their
// keys and values in the cache.
void attention(Cpu& cpu, const Heads& heads, const float* qkv, int tokens, int start,
               const Cache& cache, float* out);

// LayerNorm with a bias, and RMSNorm if it is null.
struct Norm {
    const float *weight, *bias;
    int size;
    float eps;
};

struct Gates {
    Activation activation;
    float threshold;
    int size;
};

// Some values of each token.
struct Values {
    const float* data;
    ptrdiff_t stride;  // between tokens
};

// Of each of the `vectors` that lie side by side in a token's values. `out` may be x's data.
void normalize(Cpu& cpu, const Norm& norm, Values x, int vectors, int tokens, float* out,
               ptrdiff_t out_stride);

// out (tokens, size) = the activation of `gate`, times `up` unless its data is null.
void activate(Cpu& cpu, const Gates& gates, Values gate, Values up, int tokens, float* out);

}  // namespace hotcold
