// The operators on whole vectors, and the usual layer as one call.
#include "layer.h"

#include <algorithm>

namespace hotcold {
namespace {

constexpr int kLeastGates = 1024;  // in a task

// Norms the queries and keys of each token in `qkv`, by way of `spare`.
void normalize_heads(Cpu& cpu, const Layer& layer, float* qkv, int tokens, float* spare) {
    const Timed timed(cpu, Stage::vectors);
    const size_t width = layer.sites[0].rows->length;
    const int queries = layer.heads.queries * layer.heads.size;
    const int end = queries + layer.heads.keys * layer.heads.size;
    cpu.pool.run(tokens, [&](int t, int) {
        float *x = qkv + t * width, *normed = spare + t * width;
        for (int at = 0; at < end;) {
            const Norm& norm = layer.norms[at < queries ? 2 : 3];
            cpu.kernels.norm(x + at, norm.weight, norm.bias, norm.size, norm.eps, normed + at);
            at += norm.size;
        }
        std::copy_n(normed, end, x);
    });
}

}  // namespace

void normalize(Cpu& cpu, const Norm& norm, const float* x, int tokens, float* out) {
    const Timed timed(cpu, Stage::vectors);
    cpu.pool.run(tokens, [&](int t, int) {
        const size_t at = size_t(t) * norm.size;
        if (tokens == 1) fetch(x, norm.size), fetch(norm.weight, norm.size);
        cpu.kernels.norm(x + at, norm.weight, norm.bias, norm.size, norm.eps, out + at);
    });
}

void activate(Cpu& cpu, const Gates& gates, Values gate, Values up, int tokens, float* out) {
    const Timed timed(cpu, Stage::vectors);
    const int share = ceil_div(gates.size, ceil_div(cpu.pool.threads(), std::max(tokens, 1)));
    const int step = std::max(kLeastGates, round_up(share, 16)), parts = ceil_div(gates.size, step);
    cpu.pool.run(tokens * parts, [&](int task, int) {
        const int t = task / parts, first = task % parts * step;
        const auto part = [&](Values x) {
            return x.data ? x.data + t * x.stride + first : nullptr;
        };
        cpu.kernels.activate(part(gate), part(up), std::min(step, gates.size - first),
                             gates.activation, gates.threshold,
                             out + size_t(t) * gates.size + first);
    });
}

void run_layer(Cpu& cpu, const Layer& layer, float* hidden, int tokens, const bool* sparse,
               int position, const Cache& cache) {
    int most = 0;
    for (const auto& site : layer.sites)
        if (site.rows) most = std::max({most, site.rows->count, site.rows->length});
    const size_t room = size_t(tokens) * round_up(most, 16);
    float *x = cpu.vectors.get(2 * room), *y = x + room;
    const auto project = [&](int index, bool add) {
        const auto& site = layer.sites[index];
        Selector selector = site.selector;
        selector.sparse = sparse;
        weighted_sum(cpu, *site.rows, &selector, site.bias, x, tokens, cpu.method, add,
                     add ? hidden : y);
    };
    normalize(cpu, layer.norms[0], hidden, tokens, x);
    project(0, false);
    if (layer.norms[2].size) normalize_heads(cpu, layer, y, tokens, x);
    attention(cpu, layer.heads, y, tokens, position, cache, x);
    project(1, true);
    normalize(cpu, layer.norms[1], hidden, tokens, x);
    if (layer.experts) {
        const int count = layer.router->picks;
        std::vector<int32_t> picked(size_t(tokens) * count);
        std::vector<float> weights(picked.size());
        route(cpu, *layer.router, x, tokens, picked.data(), weights.data());
        std::copy_n(picked.begin(), count, layer.picked);
        const Picks picks = {picked.data(), weights.data(), count};
        mix(cpu, *layer.experts, layer.expert_cutoffs, x, tokens, picks, sparse, true, hidden);
        return;
    }
    project(2, false);
    const int halves = layer.sites[2].rows->length;
    const Values up = {halves > layer.gates.size ? y + layer.gates.size : nullptr, halves};
    activate(cpu, layer.gates, {y, halves}, up, tokens, x);
    project(3, true);
}

}  // namespace hotcold
