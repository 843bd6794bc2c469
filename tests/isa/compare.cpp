// Runs the operators with the processor's fastest kernels and with the portable ones. Prints the
// table's name, each difference, and the number of comparisons. With the argument "briefly" it runs
// only the smallest cases.
#include <algorithm>
#include <cstdio>
#include <functional>

#include "delta.h"
#include "indexed_attention.h"
#include "inputs.h"
#include "mamba.h"

namespace hotcold {
namespace {

#ifdef EMULATED_AVX512
constexpr bool kOnlyNibbles = true;
const Kernels& tested() {
    static Kernels table = kPortable;
    table.name = "avx512", table.nibbles = kAvx512Nibbles;
    table.trellis.axpy = kAvx512TrellisAxpy;
    return table;
}
#else
constexpr bool kOnlyNibbles = false;
const Kernels& tested() { return *available_kernels()[0]; }
#endif

// Integer sums are exact. Float sums differ by the rounding that a fused multiply-add leaves out.
constexpr float kExact = 0, kRounding = 2e-5f;

char label[100];
int comparisons = 0, failures = 0;

// Each token of `width` values may be off by `tolerance` times its largest.
void compare(const char* what, int threads, const Floats& actual, const Floats& expected,
             size_t width, float tolerance) {
    ++comparisons;
    float peak = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        if (i % width == 0) {
            peak = 0;
            for (size_t j = i; j < i + width; ++j)
                if (std::isfinite(expected[j])) peak = std::max(peak, std::fabs(expected[j]));
        }
        const float a = actual[i], b = expected[i];
        if (a == b || (a != a && b != b) || std::fabs(a - b) <= tolerance * peak) continue;
        printf("%s, %s, %d threads: value %zu is %.9g, not %.9g\n", label, what, threads, i, a, b);
        ++failures;
        return;
    }
}

enum Methods { kSparse, kDense, kShared };  // each includes those before it

// Near the portable result, and then the same bits by any method and on any number of threads.
void check(const char* what, size_t width, float tolerance, Methods others,
           const std::function<Floats(Cpu&, Method)>& run) {
    static Cpu portable(1, kPortable), cpus[] = {{1, tested()}, {3, tested()}, {16, tested()}};
    const Floats first = run(cpus[0], Method::sparse);
    compare(what, 1, first, run(portable, Method::sparse), width, tolerance);
    for (Cpu& cpu : cpus) {
        const int threads = cpu.pool.threads();
        if (threads > 1) compare(what, threads, run(cpu, Method::sparse), first, width, kExact);
        if (others >= kDense)
            compare("dense", threads, run(cpu, Method::dense), first, width, kExact);
        if (others >= kShared)
            compare("shared", threads, run(cpu, Method::shared), first, width, kExact);
    }
}

void check_weighted_sum(const Matrix& rows, int tokens, const Floats& x, bool select) {
    const Floats bias = uniform(rows.length), centre = uniform(rows.count, -0.1f, 0.1f);
    const Floats norms = uniform(rows.count, 0.5f, 2), before = uniform(tokens * rows.length);
    std::vector<int32_t> order(rows.count);
    for (int r = 0; r < rows.count; ++r) order[r] = rows.count - 1 - r;
    const std::unique_ptr<bool[]> sparse(new bool[tokens]);
    for (int t = 0; t < tokens; ++t) sparse[t] = t % 3 != 1;
    const Selector selector = {order.data(), centre.data(), norms.data(), 0.4f,
                               0.9f,         sparse.get(),  0.7f};
    const Methods methods = rows.even < rows.count ? kShared : kDense;
    check("weighted_sum", rows.length, rows.nibbles() ? kExact : kRounding, methods,
          [&](Cpu& cpu, Method method) {
              Floats out = before;
              weighted_sum(cpu, rows, select ? &selector : nullptr, select ? bias.data() : nullptr,
                           x.data(), tokens, method, select, out.data());
              return out;
          });
}

void check_dot(const Matrix& rows, int tokens, const Floats& x, bool select) {
    const Floats bias = uniform(rows.count);
    const std::unique_ptr<bool[]> selected(new bool[tokens * rows.count]);
    for (int i = 0; i < tokens * rows.count; ++i) selected[i] = random_bits() % 3;
    const bool halves = rows.format == Format::f16;
    const Methods methods = halves ? kSparse : kDense;
    check("dot", rows.count, halves ? kRounding : kExact, methods, [&](Cpu& cpu, Method method) {
        Floats out(tokens * rows.count, 7);
        dot(cpu, rows, select ? bias.data() : nullptr, x.data(), tokens,
            select ? selected.get() : nullptr, method, out.data());
        return out;
    });
}

void check_rows(int count, int length, Mix mix, int tokens, Fill fill = kRandom) {
    for (Format format :
         {Format::f16, Format::q4_0, Format::q4_0_t, Format::rotated, Format::mxfp4_t}) {
        if (kOnlyNibbles && (format == Format::f16 || format == Format::mxfp4_t)) continue;
        if (mix.six + mix.five + mix.coded() > 0 && format != Format::rotated) continue;
        const Matrix rows(layout(format, count, length, mix), fill);
        snprintf(label, sizeof label, "format %d, %d by %d, %d trellis rows, fill %d, %d tokens",
                 int(format), rows.count, length, mix.coded(), fill, tokens);
        const auto inputs = [&](int size) {
            return fill == kRandom ? random_tokens(tokens, size) : extreme_tokens(size);
        };
        const bool select = fill == kRandom && tokens % 2;
        if (rows.nibbles() || !kOnlyNibbles)
            check_weighted_sum(rows, tokens, inputs(rows.count), select);
        if (!rows.scale_rows()) check_dot(rows, tokens, inputs(length), select);
    }
}

// The bytes and the scales, with a row of zeros, one with an outlier and one with a NaN.
void check_encoder(int bits, int columns) {
    constexpr int kRows = 5;
    snprintf(label, sizeof label, "%d bits, %d columns", bits, columns);
    const size_t size = kRows * plane_bytes(columns, bits);
    Floats values = uniform(kRows * columns);
    std::fill_n(values.begin(), columns, 0.0f);
    values[columns + 3] = 1e4f, values[2 * columns + 3] = NAN;
    check("encode", 1, kExact, kSparse, [&](Cpu& cpu, Method) {
        const Fenced rows(size);
        Floats out(kRows);
        encode_trellis(cpu, bits, values.data(), kRows, columns, rows.data, out.data());
        out.insert(out.end(), rows.data, rows.data + size);
        return out;
    });
}

void check_trellis() {
    for (int bits = 2; bits <= 5; ++bits) {
        const auto alike = [&](int count) {
            Mix mix = {};
            mix.trellis[5 - bits] = count;
            return mix;
        };
        // Every way in which a row can end, and every number of tokens that share a sweep.
        for (int ending = 1; ending <= 5; ++ending)
            check_rows(7, 64 * ending - 3, alike(7), ending);
        for (Fill fill : {kLeast, kMost}) check_rows(64, 64, alike(64), kExtremeTokens, fill);
        if (kOnlyNibbles) continue;
        for (int columns : {64, 128, 192, 256, 576}) check_encoder(bits, columns);
    }
    for (int tokens : {1, 6}) check_rows(165, 449, {32, 32, 0, {32, 32, 32, 5}}, tokens);
    check_rows(3, kTile + 100, {0, 0, 0, {3}}, 1);
    check_rows(70, 2400, {0, 0, 0, {64, 6}}, 7);      // two wide panels
    check_rows(770, 64, {32, 32, 0, {352, 354}}, 7);  // enough rows for three threads to share
    for (const int tokens : {3, 5, 8}) check_rows(3, 400, {0, 0, 0, {0, 0, 3}}, tokens);
}

void check_attention(int queries, int keys, int size, int window, float cap, float magnitude = 1) {
    constexpr int kTokens = 37, kFirst = 35;  // then one at a time
    snprintf(label, sizeof label, "%d and %d heads of %d, window %d", queries, keys, size, window);
    const int width = queries * size, qkv_width = width + 2 * keys * size;
    const Floats frequencies = uniform(size / 2, 0);
    Floats qkv = uniform(kTokens * qkv_width);
    for (int t = 0; t < kTokens; ++t) qkv[(t + 1) * qkv_width - 1] *= magnitude;
    const Heads heads = {queries, keys, size, frequencies.data(), window, cap};
    for (bool bytes : {false, true})
        check(
            bytes ? "q8 attention" : "attention", size, kRounding, kSparse, [&](Cpu& cpu, Method) {
                std::vector<uint8_t> memory(ceil_div(kTokens, kPage) * keys * 2 * kPage * 2 * size);
                Floats out(kTokens * width);
                for (int start = 0, tokens = kFirst; start < kTokens; start += tokens, tokens = 1)
                    attention(cpu, heads, &qkv[start * qkv_width], tokens, start,
                              {memory.data(), bytes}, &out[start * width]);
                return out;
            });
}

// The index has no queries, so that no rounding can change its choice.
void check_indexed(int queries, int keys, int size) {
    constexpr int kTokens = 37, kIndex = 8;
    snprintf(label, sizeof label, "%d and %d indexed heads of %d", queries, keys, size);
    const Floats frequencies = uniform(size / 2, 0), norm = uniform(kIndex);
    const Floats qkv = uniform(kTokens * (queries + 2 * keys) * size), index(kTokens * 2 * kIndex);
    const Indexed shape = {queries, keys, size, frequencies.data(), 1,    kIndex,
                           2,       2,    17,   norm.data(),        1e-6f};
    for (bool bytes : {false, true})
        check("indexed attention", size, kRounding, kSparse, [&](Cpu& cpu, Method) {
            std::vector<uint8_t> memory(2 * shape.page_bytes({nullptr, bytes}));
            Floats out(kTokens * queries * size);
            indexed_attention(cpu, shape, qkv.data(), index.data(), kTokens, 0,
                              {memory.data(), bytes}, out.data());
            return out;
        });
}

template <class Mixer>
void check_recurrence(const char* what, const Mixer& mixer) {
    constexpr int kTokens = 20, kFirst = 18;  // then one at a time
    const int width = mixer.values(), x_width = mixer.channels() + width;
    const Floats x = uniform(kTokens * x_width), rates = uniform(kTokens * mixer.rates());
    check(what, width, kRounding, kSparse, [&](Cpu& cpu, Method) {
        Floats before(mixer.snapshot_floats()), after = before, out(kTokens * width);
        for (int start = 0, tokens = kFirst; start < kTokens; start += tokens, tokens = 1) {
            recur(cpu, mixer, &x[start * x_width], &rates[start * mixer.rates()], tokens,
                  start ? before.data() : nullptr, after.data(), &out[start * width]);
            before.swap(after);
        }
        return out;
    });
}

void check_delta(int key_heads, int value_heads, int key_dim, int value_dim, int taps) {
    snprintf(label, sizeof label, "%d heads of %d by %d", value_heads, key_dim, value_dim);
    Delta delta = {key_heads, value_heads, key_dim, value_dim, {}, nullptr, nullptr, {}};
    const Floats filters = uniform(taps * delta.channels()), weight = uniform(value_dim);
    const Floats biases = uniform(value_heads), scales = uniform(value_heads, -1, 0);
    delta.convolution = {filters.data(), nullptr, taps, delta.channels()};
    delta.decay_bias = biases.data(), delta.decay_scale = scales.data();
    delta.norm = {weight.data(), nullptr, value_dim, 1e-4f};
    check_recurrence("delta rule", delta);
}

void check_mamba(int heads, int head_dim, int groups, int state_size, int taps) {
    snprintf(label, sizeof label, "%d heads of %d by %d", heads, state_size, head_dim);
    Mamba mamba = {};
    mamba.heads = heads, mamba.head_dim = head_dim;
    mamba.groups = groups, mamba.state_size = state_size;
    const int channels = mamba.channels();
    const Floats filters = uniform(taps * channels), filter_bias = uniform(channels);
    const Floats biases = uniform(heads), scales = uniform(heads, -1, 0), skips = uniform(heads);
    const Floats weight = uniform(mamba.values());
    mamba.convolution = {filters.data(), filter_bias.data(), taps, channels};
    mamba.step_bias = biases.data(), mamba.decay_scale = scales.data(), mamba.skip = skips.data();
    mamba.norm = weight.data(), mamba.eps = 1e-4f;
    mamba.least_step = 0.3f, mamba.most_step = 1.2f;
    check_recurrence("Mamba-2", mamba);
}

// These kernels take one vector, and run on one thread.
void check_vectors(int size) {
    snprintf(label, sizeof label, "%d values", size);
    const auto both = [&](const char* what, float tolerance, const auto& run) {
        Floats actual(size), expected(size);
        run(tested(), actual.data()), run(kPortable, expected.data());
        compare(what, 1, actual, expected, size, tolerance);
    };
    Floats x = uniform(size, -2, 9);
    const Floats y = uniform(size), z = uniform(size), lines = uniform(64 * size, 0);
    for (const float* bias : {z.data(), static_cast<const float*>(nullptr)})
        both("norm", kRounding, [&](const Kernels& kernels, float* out) {
            kernels.norm(x.data(), y.data(), bias, size, 0.1f, out);
        });
    both("read", kExact, [&](const Kernels& kernels, float* out) {
        *out = kernels.read(lines.data(), lines.size());
    });
    const float extremes[] = {-100, 100, -1e30f, INFINITY, NAN};
    std::copy_n(extremes, std::min(size - 1, 5), x.begin());
    for (int activation = 0; activation <= int(Activation::sigmoid); ++activation)
        for (const float* up : {y.data(), static_cast<const float*>(nullptr)})
            both("activate", kExact, [&](const Kernels& kernels, float* out) {
                kernels.activate(x.data(), up, size, Activation(activation), 0.5f, out);
            });
}

void check_small_cases() {
    check_rows(1, 1, {1, 0, 0}, 1);
    check_rows(3, 65, {0, 0, 0}, 2);
    check_rows(33, 64, {32, 0, 0}, 3);
    check_rows(35, 65, {0, 0, 0, {32, 3}}, 2);
    if (kOnlyNibbles) return;
    for (int size : {1, 7, 8, 100, 515}) check_vectors(size);
    check_attention(1, 1, 8, 1000, 0, 1e6f);  // beyond float16
}

void check_large_cases() {
    for (int tokens : {4, 5, 6, 13}) check_rows(37, 170, {37, 0, 0}, tokens);  // every size of tile
    check_rows(161, 449, {64, 0, 0}, 3);  // every size of block
    check_rows(9, kTile + 100, {0, 0, 0}, 2);
    check_rows(2, 64, {0, 0, 0}, 270);
    check_rows(33, 4096, {32, 0, 0}, 1);
    check_rows(4096, 33, {64, 0, 0}, 1);
    for (int tokens : {1, 5}) check_rows(140, 449, {32, 32, 64}, tokens);
    check_rows(37, 130, {0, 32, 5}, 3);
    check_rows(7, 320, {0, 7, 0}, 3);
    check_rows(35, kTile + 100, {0, 32, 3}, 1);
    for (Fill fill : {kLeast, kMost}) {
        check_rows(128, 192, {0, 64, 64}, kExtremeTokens, fill);
        check_rows(288, 64, {0, 0, 0}, kExtremeTokens, fill);
        check_rows(32, 320, {32, 0, 0}, kExtremeTokens, fill);
    }
    check_trellis();
    if (kOnlyNibbles) return;
    check_attention(6, 2, 24, 1000, 0);
    check_attention(2, 2, 64, 3, 0);
    check_attention(5, 1, 80, 33, 1.5f);
    check_attention(4, 1, 16, 1000, 0);
    check_indexed(7, 1, 40);
    check_delta(2, 4, 16, 56, 4);
    check_mamba(4, 56, 2, 16, 4);
}

}  // namespace
}  // namespace hotcold

int main(int count, char** arguments) {
    using namespace hotcold;
    printf("%s\n", tested().name);
    check_small_cases();
    if (count < 2 || strcmp(arguments[1], "briefly")) check_large_cases();
    printf("%d comparisons\n", comparisons);
    return failures != 0;
}
