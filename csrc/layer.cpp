// The operators on whole vectors, and the usual layer as one call.
#include "layer.h"

#include <algorithm>

namespace hotcold {

void normalize(Cpu& cpu, const Norm& norm, const float* x, int tokens, float* out) {
    cpu.pool.run(tokens, [&](int t, int) {
        const size_t at = size_t(t) * norm.size;
        cpu.kernels.norm(x + at, norm.weight, norm.bias, norm.size, norm.eps, out + at);
    });
}

void activate(Cpu& cpu, const Gates& gates, Values gate, Values up, int tokens, float* out) {
    const int step = 4096, parts = ceil_div(gates.size, step);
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

void run_layer(Cpu& cpu, const Layer& layer, float* hidden, bool sparse, int position,
               const Cache& cache) {
    int most = 0;
    for (const auto& site : layer.sites)
        if (site.rows) most = std::max({most, site.rows->count, site.rows->length});
    float *x = cpu.vectors.get(2 * size_t(round_up(most, 16))), *y = x + round_up(most, 16);
    const auto project = [&](int index, bool add) {
        const auto& site = layer.sites[index];
        Selector selector = site.selector;
        selector.sparse = &sparse;
        weighted_sum(cpu, *site.rows, &selector, site.bias, x, 1, cpu.method, add,
                     add ? hidden : y);
    };
    normalize(cpu, layer.norms[0], hidden, 1, x);
    project(0, false);
    if (layer.norms[2].size) {
        const int queries = layer.heads.queries * layer.heads.size;
        const int end = queries + layer.heads.keys * layer.heads.size;
        for (int at = 0; at < end;) {
            const Norm& norm = layer.norms[at < queries ? 2 : 3];
            normalize(cpu, norm, y + at, 1, x + at);
            at += norm.size;
        }
        std::copy_n(x, end, y);
    }
    attention(cpu, layer.heads, y, 1, position, cache, x);
    project(1, true);
    normalize(cpu, layer.norms[1], hidden, 1, x);
    if (layer.experts) {
        std::vector<int32_t> picked(layer.router->picks);
        std::vector<float> weights(picked.size());
        route(cpu, *layer.router, x, 1, picked.data(), weights.data());
        std::copy(picked.begin(), picked.end(), layer.picked);
        const Picks picks = {picked.data(), weights.data(), layer.router->picks};
        return mix(cpu, *layer.experts, layer.expert_cutoffs, x, 1, picks, &sparse, true, hidden);
    }
    project(2, false);
    const bool gated = layer.sites[2].rows->length > layer.gates.size;
    activate(cpu, layer.gates, {y, 0}, {gated ? y + layer.gates.size : nullptr, 0}, 1, x);
    project(3, true);
}

}  // namespace hotcold
