// The operators on whole vectors, and the usual layer as one call.
#include <algorithm>

#include "operators.h"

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
        most = std::max({most, site.rows->count, site.rows->length});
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
    attention(cpu, layer.heads, y, 1, position, cache, x);
    project(1, true);
    normalize(cpu, layer.norms[1], hidden, 1, x);
    project(2, false);
    const bool gated = layer.sites[2].rows->length > layer.gates.size;
    activate(cpu, layer.gates, {y, 0}, {gated ? y + layer.gates.size : nullptr, 0}, 1, x);
    project(3, true);
}

}  // namespace hotcold
