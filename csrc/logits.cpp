// Threads find the greatest logit of each of many small sets. Few sets can then hold a candidate.
#include "logits.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace hotcold {
namespace {

// A chunk of logits has a set for each lane: every 16th logit, so that the search vectorizes.
constexpr int kLanes = 16, kChunk = 1024;

// Sets a chunk's `peaks`, which are NaN unless all of its logits are finite.
void finish_chunk(const Kernels& kernels, float* logits, int size, float cap, float* peaks) {
    float faults[kLanes] = {};
    const auto each_logit = [&](const auto& use) {
        int first = 0;
        for (; first + kLanes <= size; first += kLanes)
#pragma GCC unroll 1
            for (int lane = 0; lane < kLanes; ++lane) use(logits[first + lane], lane);
        for (int lane = 0; first + lane < size; ++lane) use(logits[first + lane], lane);
    };
    each_logit([&](float logit, int lane) { faults[lane] += logit - logit; });
    if (cap != 0) {  // tanh(x) is 2 * sigmoid(2 * x) - 1
        for (int i = 0; i < size; ++i) logits[i] *= 2 / cap;
        kernels.activate(logits, nullptr, size, Activation::sigmoid, 0, logits);
        for (int i = 0; i < size; ++i) logits[i] = (2 * logits[i] - 1) * cap;
    }
    float most[kLanes];
    std::fill_n(most, kLanes, -INFINITY);
    each_logit([&](float logit, int lane) { most[lane] = std::max(most[lane], logit); });
    for (int lane = 0; lane < kLanes; ++lane) peaks[lane] = most[lane] + faults[lane];
}

// `ranked` has room for a copy of the peaks, and `found` for every logit's place.
void find_candidates(const float* logits, int size, const float* peaks, int sets, int count,
                     float* ranked, int32_t* found, int32_t* candidates) {
    if (std::any_of(peaks, peaks + sets, [](float peak) { return std::isnan(peak); })) {
        std::fill_n(candidates, count, -1);
        return;
    }
    // The greatest peaks of `count` sets are that many logits, so none below them is needed.
    float floor = -INFINITY;
    if (count <= sets) {
        std::copy_n(peaks, sets, ranked);
        std::nth_element(ranked, ranked + count - 1, ranked + sets, std::greater<>());
        floor = ranked[count - 1];
    }
    int32_t* end = found;
    for (int set = 0; set < sets; ++set) {
        if (peaks[set] < floor) continue;
        const int first = set / kLanes * kChunk, last = std::min(first + kChunk, size);
        for (int at = first + set % kLanes; at < last; at += kLanes)
            if (logits[at] >= floor) *end++ = at;
    }
    std::nth_element(found, found + count - 1, end, [&](int a, int b) {
        return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
    });
    std::partial_sort_copy(found, found + count, candidates, candidates + count);
}

}  // namespace

void finish_logits(Cpu& cpu, float* logits, int size, int tokens, float cap, int count,
                   int32_t* candidates) {
    if (tokens == 0) return;
    const Timed timed(cpu, Stage::vectors);
    const int threads = cpu.pool.threads(), chunks = ceil_div(size, kChunk), sets = chunks * kLanes;
    float* peaks = cpu.peaks.get(size_t(tokens) * sets);
    const int parts = std::min(chunks, ceil_div(threads, tokens));
    cpu.pool.run(tokens * parts, [&](int task, int) {
        const size_t t = task / parts;
        const int part = task % parts;
        for (int chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk)
            finish_chunk(cpu.kernels, logits + t * size + chunk * kChunk,
                         std::min(kChunk, size - chunk * kChunk), cap,
                         peaks + t * sets + chunk * kLanes);
    });
    float* ranked = cpu.partial.get(size_t(threads) * sets);
    int32_t* found = cpu.sums.get(size_t(threads) * size);  // of which few pages are ever touched
    cpu.pool.run(tokens, [&](size_t t, size_t thread) {
        find_candidates(logits + t * size, size, peaks + t * sets, sets, count,
                        ranked + thread * sets, found + thread * size, candidates + t * count);
    });
}

}  // namespace hotcold
