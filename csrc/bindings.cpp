// The Python module. Every shape and index is checked here, and all work runs without the GIL.
#include <nanobind/stl/tuple.h>

#include "bind_experts.h"
#include "bind_recurrent.h"
#include "bind_rows.h"
#include "layer.h"
#include "mapping_guard.h"

using namespace nb::literals;

namespace hotcold {
namespace {

constexpr int kMostFusedTokens = 32;  // FUSED_TOKENS in backends/fused.py

void make_cpu(Cpu* self, int threads, const std::string& name) {
    require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
    auto table = available_kernels();
    while (*table && name != (*table)->name) ++table;
    require(*table, "this processor cannot run those kernels");
    new (self) Cpu(threads, **table);
}

template <Method method>
void sum_rows(Cpu& cpu, const OwnedRows& rows, Input x, Output out) {
    const int tokens = tokens_of(x, rows.count, out, rows.length);
    rows.require_summable();
    Running running(cpu);
    weighted_sum(cpu, rows, nullptr, nullptr, x.data(), tokens, method, false, out.data());
}

void project(Cpu& cpu, const Site& site, Input x, float threshold, float limit,
             Array<const bool, 1> sparse, Output out, bool add, float fine) {
    const int tokens = tokens_of(x, site.rows.count, out, site.rows.length);
    require(sparse.size() == size_t(tokens), "sparse needs one flag a token");
    const Selector selector = site.selector({threshold, limit, fine}, sparse.data());
    Running running(cpu);
    weighted_sum(cpu, site.rows, &selector, site.bias.data(), x.data(), tokens, cpu.method, add,
                 out.data());
}

void dot_rows(Cpu& cpu, const OwnedRows& rows, Input x,
              std::optional<Array<const bool, 2>> selected, Output out,
              std::optional<Vector> bias) {
    require(!rows.scale_rows(), "q4_0_t and mxfp4_t rows can only be summed");
    require(!bias || bias->size() == size_t(rows.count), "the bias needs one entry a row");
    const int tokens = tokens_of(x, rows.length, out, rows.count);
    require(!selected || (selected->shape(0) == out.shape(0) && selected->shape(1) == out.shape(1)),
            "the selection must have the output's shape");
    Running running(cpu);
    dot(cpu, rows, bias ? bias->data() : nullptr, x.data(), tokens,
        selected ? selected->data() : nullptr, cpu.method, out.data());
}

void encode(Cpu& cpu, int bits, Input values, Array<uint8_t, 2> rows, Array<float, 1> scales) {
    const int count = size_of(values.shape(0)), columns = size_of(values.shape(1));
    require(bits >= 2 && bits <= 5, "trellis rows have from 2 to 5 bits");
    require(columns % 64 == 0, "the values must be padded to a multiple of 64");
    require(rows.shape(0) == values.shape(0) && scales.size() == values.shape(0) &&
                rows.shape(1) == plane_bytes(columns, bits),
            "the rows or their scales have the wrong shape");
    Running running(cpu);
    encode_trellis(cpu, bits, values.data(), count, columns, rows.data(), scales.data());
}

void codes_of(Cpu& cpu, int bits, Bytes rows, size_t length, Array<uint8_t, 2> out) {
    const int count = size_of(rows.shape(0)), columns = size_of(length);
    require(bits >= 2 && bits <= 5, "trellis rows have from 2 to 5 bits");
    require(columns % 64 == 0 && rows.shape(1) == plane_bytes(columns, bits),
            "the rows do not have the bytes that their length needs");
    require(out.shape(0) == rows.shape(0) && out.shape(1) == size_t(round_up(columns, kBlock)),
            "the codes need room for whole blocks");
    Running running(cpu);
    for (int r = 0; r < count; ++r)
        cpu.kernels.trellis.decode(bits, rows.data() + r * rows.shape(1), rows.shape(1), 0, columns,
                                   out.data() + r * out.shape(1));
}

using Growth = std::pair<float, size_t>;  // of queries, and its span

Heads heads_of(const Vector& frequencies, size_t keys, size_t width, size_t window, float cap,
               Growth growth, const std::optional<Vector>& sinks) {
    const int size = size_of(2 * frequencies.size());
    require(size % 8 == 0, "the head size must be a multiple of 8");
    require(size_of(width) % (size_t(size) * size_of(keys)) == 0,
            "the query heads do not fit the cache's heads");
    require(!sinks || sinks->size() == width / size, "each query head needs one sink");
    require(growth.second > 0, "the span of the queries' growth is zero");
    return {int(width) / size,
            int(keys),
            size,
            frequencies.data(),
            window && window < 2 * kMostSize ? int(window) : int(2 * kMostSize),
            cap,
            growth.first,
            int(std::min(growth.second, 2 * kMostSize)),
            sinks ? sinks->data() : nullptr};
}

template <class Cell>
Cache cache_of(const Array<Cell, 4>& cache, const Heads& heads, size_t start, int tokens) {
    const Cache view = {reinterpret_cast<uint8_t*>(cache.data()), sizeof(Cell) == 1};
    require(cache.shape(1) == size_t(heads.keys) && cache.shape(2) == 2 &&
                cache.shape(3) * sizeof(Cell) == kPage * view.head_bytes(heads.size),
            "the cache does not fit the head size");
    require(start <= kMostSize && start + tokens <= cache.shape(0) * kPage,
            "the cache is too short");
    return view;
}

size_t qkv_width(const Heads& heads) {
    return size_t(heads.queries + (heads.borrows ? 0 : 2 * heads.keys)) * heads.size;
}

template <class Cell>
void attend(Cpu& cpu, Input qkv, Vector frequencies, Array<Cell, 4> cache, size_t start, Output out,
            size_t window, float cap, Growth growth, std::optional<Vector> sinks, bool borrows) {
    Heads heads = heads_of(frequencies, cache.shape(1), out.shape(1), window, cap, growth, sinks);
    heads.borrows = borrows;
    const int tokens = tokens_of(qkv, qkv_width(heads), out, out.shape(1));
    const Cache view = cache_of(cache, heads, start, tokens);
    Running running(cpu);
    attention(cpu, heads, qkv.data(), tokens, int(start), view, out.data());
}

Norm norm_of(const Vector& weight, const std::optional<Vector>& bias, float eps) {
    require(!bias || bias->size() == weight.size(), "the bias must have the weight's size");
    return {weight.data(), bias ? bias->data() : nullptr, size_of(weight.size()), eps};
}

void norm(Cpu& cpu, Input x, Vector weight, std::optional<Vector> bias, float eps, Output out) {
    const Norm view = norm_of(weight, bias, eps);
    const int tokens = tokens_of(x, view.size, out, view.size);
    Running running(cpu);
    normalize(cpu, view, x.data(), tokens, out.data());
}

void activate_gates(Cpu& cpu, Strided gate, std::optional<Strided> up, const std::string& name,
                    float threshold, Output out) {
    const Gates gates = gates_of(name, threshold, out.shape(1));
    const int size = gates.size, tokens = tokens_of(gate, size, out, size);
    if (up) tokens_of(*up, size, out, size);
    require(size == 1 || tokens == 0 || (gate.stride(1) == 1 && (!up || up->stride(1) == 1)),
            "a token's values must be adjacent");
    const auto view = [](const Strided& x) { return Values{x.data(), x.stride(0)}; };
    Running running(cpu);
    activate(cpu, gates, view(gate), up ? view(*up) : Values{}, tokens, out.data());
}

using NormArrays = std::pair<Vector, std::optional<Vector>>;

// The view, with what it points into kept alive.
struct OwnedLayer : Layer {
    OwnedLayer(std::vector<NormArrays> norm_arrays, float eps, std::vector<Site> matrices,
               std::array<std::array<float, 3>, 4> cutoffs, Vector frequencies, size_t keys,
               size_t window, float cap, const std::string& activation, float threshold,
               const OwnedRouter* routing, const OwnedExperts* routed,
               std::optional<Array<int32_t, 2>> picks, Growth growth, std::optional<Vector> sinks)
        : Layer(),
          norms_(std::move(norm_arrays)),
          sites_(std::move(matrices)),
          frequencies_(frequencies),
          picks_(picks),
          sinks_(sinks) {
        router = routing, experts = routed;
        require(!router == !experts, "a router and its experts come together");
        require(sites_.size() == (experts ? 2 : 4), "a layer has four sites, or two and experts");
        require(norms_.size() == 2 || norms_.size() == 4,
                "a layer has two norms, and perhaps those of queries and keys");
        for (size_t i = 0; i < norms_.size(); ++i)
            norms[i] = norm_of(norms_[i].first, norms_[i].second, eps);
        for (size_t i = 0; i < sites_.size(); ++i)
            sites[i] = {&sites_[i].rows, sites_[i].selector(cutoffs[i], nullptr),
                        sites_[i].bias.data()};
        const Rows &qkv = sites_[0].rows, &out = sites_[1].rows;
        heads = heads_of(frequencies, keys, out.count, window, cap, growth, sinks_);
        require_widths({norms[1].size, qkv.count, out.length});
        require(size_t(qkv.length) == qkv_width(heads), "QKV does not fit the heads");
        require(norms_.size() == 2 || (heads.queries * heads.size % norms[2].size == 0 &&
                                       heads.keys * heads.size % norms[3].size == 0),
                "the norms do not fit the heads");
        if (experts) {
            expert_cutoffs = cutoffs_of_experts({cutoffs[2], cutoffs[3]});
            require_widths({router->rows->length, experts->width});
            require(picks && picks->size() == size_t(router->picks), "the picks need their room");
            picked = picks->data();
            require(size_t(router->rows->count) == experts->each.size(),
                    "the router needs one row an expert");
            return;
        }
        const Rows &up = sites_[2].rows, &down = sites_[3].rows;
        gates = gates_of(activation, threshold, down.count);
        require_widths({up.count, down.length});
        require(up.length == down.count || up.length == 2 * down.count, "the FFN's halves differ");
    }
    OwnedLayer(const OwnedLayer&) = delete;

private:
    void require_widths(std::initializer_list<int> widths) const {
        for (int width : widths) require(width == norms[0].size, "the layer's widths differ");
    }

    std::vector<NormArrays> norms_;
    std::vector<Site> sites_;
    Vector frequencies_;
    std::optional<Array<int32_t, 2>> picks_;
    std::optional<Vector> sinks_;
};

// Runs a few tokens of one sequence through the layers. Returns the weights that each skipped.
template <class Cell>
std::vector<int64_t> decode(Cpu& cpu, const std::vector<const OwnedLayer*>& layers, Output hidden,
                            Array<const bool, 1> sparse, const std::vector<Array<Cell, 4>>& caches,
                            size_t position) {
    const int tokens = size_of(hidden.shape(0));
    require(tokens <= kMostFusedTokens, "too many tokens");
    require(sparse.size() == size_t(tokens), "sparse needs one flag a token");
    require(caches.size() == layers.size(), "each layer needs its cache");
    std::vector<Cache> views;
    for (size_t i = 0; i < layers.size(); ++i) {
        require(layers[i] && hidden.shape(1) == size_t(layers[i]->norms[0].size),
                "the hidden states must have each layer's width");
        views.push_back(cache_of(caches[i], layers[i]->heads, position, tokens));
    }
    std::vector<int64_t> skipped(layers.size());
    Running running(cpu);
    for (size_t i = 0; i < layers.size(); ++i) {
        const int64_t before = cpu.weights_skipped;
        run_layer(cpu, *layers[i], hidden.data(), tokens, sparse.data(), int(position), views[i]);
        skipped[i] = cpu.weights_skipped - before;
    }
    return skipped;
}

void start_timing(Cpu& cpu) {
    Running running(cpu);
    for (StageTime& time : cpu.stage_times) time = {};
    cpu.pool.set_timing(true);
}

// Each stage's name and seconds, and the seconds that all threads together spent in shared tasks.
std::vector<std::tuple<std::string, double, double>> stop_timing(Cpu& cpu) {
    Running running(cpu);
    cpu.pool.set_timing(false);
    std::vector<std::tuple<std::string, double, double>> stages;
    for (const StageTime& time : cpu.stage_times)
        stages.emplace_back(kStageNames[stages.size()], time.wall / 1e9, time.busy / 1e9);
    return stages;
}

double read(Cpu& cpu, Input x) {
    require(x.shape(1) % 64 == 0, "rows must be a multiple of 64 floats");
    std::vector<float> sums(size_of(x.shape(0)));
    Running running(cpu);
    cpu.pool.run(int(sums.size()), [&](int r, int) {
        sums[r] = cpu.kernels.read(x.data() + r * x.shape(1), x.shape(1));
    });
    double total = 0;
    for (float sum : sums) total += sum;
    return total;
}

}  // namespace
}  // namespace hotcold

NB_MODULE(_native, module) {
    using namespace hotcold;
    nb::set_leak_warnings(false);  // a model may well be alive when Python exits
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (auto table = available_kernels(); *table; ++table) names.push_back((*table)->name);
        return names;
    });
    nb::class_<MappingGuard>(module, "MappingGuard")
        .def(
            "__init__",
            [](MappingGuard* self, Array<const uint8_t, 1> mapping) {
                new (self) MappingGuard(mapping.data(), mapping.size());
            },
            "mapping"_a.noconvert(), nb::keep_alive<1, 2>())
        .def_prop_ro("faulted", &MappingGuard::faulted);
    nb::class_<OwnedRows>(module, "Rows")
        .def(nb::init<const std::string&, size_t, Bytes, Vector, Vector, Bytes, Bytes, Bytes, Bytes,
                      Bytes, Bytes>());
    nb::class_<Site>(module, "Site")
        .def(nb::init<const OwnedRows&, Array<const int32_t, 1>, Vector, Vector, Vector>());
    nb::class_<OwnedLayer>(module, "Layer")
        .def(nb::init<std::vector<NormArrays>, float, std::vector<Site>,
                      std::array<std::array<float, 3>, 4>, Vector, size_t, size_t, float,
                      const std::string&, float, const OwnedRouter*, const OwnedExperts*,
                      std::optional<Array<int32_t, 2>>, Growth, std::optional<Vector>>(),
             "norms"_a, "eps"_a, "sites"_a, "cutoffs"_a, "frequencies"_a, "keys"_a, "window"_a,
             "cap"_a, "activation"_a, "threshold"_a, "router"_a = nb::none(),
             "experts"_a = nb::none(), "picked"_a.noconvert() = nb::none(),
             "growth"_a = Growth(0, 1), "sinks"_a = nb::none(), nb::keep_alive<1, 12>(),
             nb::keep_alive<1, 13>());
    // An output that was converted would be a copy, and its results lost.
    const auto out = "out"_a.noconvert();
    nb::class_<Cpu> cpu_class(module, "Cpu");
    bind_recurrent(module, cpu_class);
    bind_experts(module, cpu_class);
    cpu_class.def("__init__", make_cpu)
        .def_prop_ro("weights_skipped", [](const Cpu& cpu) { return cpu.weights_skipped.load(); })
        .def_prop_ro("bytes_read", [](const Cpu& cpu) { return cpu.bytes_read.load(); })
        .def("use",
             [](Cpu& cpu, const std::string& name) {
                 cpu.method = named<Method>(name, {"automatic", "sparse", "dense", "shared"},
                                            "unknown method");
             })
        .def("axpy", sum_rows<Method::sparse>, "rows"_a, "x"_a, out)
        .def("matmul", sum_rows<Method::dense>, "rows"_a, "x"_a, out)
        .def("dot", dot_rows, "rows"_a, "x"_a, "selected"_a.none(), out, "bias"_a = nb::none())
        .def("encode", encode, "bits"_a, "values"_a, "rows"_a.noconvert(), "scales"_a.noconvert())
        .def("codes", codes_of, "bits"_a, "rows"_a, "columns"_a, out)
        .def("project", project, "site"_a, "x"_a, "threshold"_a, "limit"_a, "sparse"_a, out,
             "add"_a, "fine"_a = 0.0f)
        .def("attend", attend<uint16_t>, "qkv"_a, "frequencies"_a, "cache"_a.noconvert(), "start"_a,
             out, "window"_a = 0, "cap"_a = 0.0f, "growth"_a = Growth(0, 1), "sinks"_a = nb::none(),
             "borrows"_a = false)
        .def("attend", attend<int8_t>, "qkv"_a, "frequencies"_a, "cache"_a.noconvert(), "start"_a,
             out, "window"_a = 0, "cap"_a = 0.0f, "growth"_a = Growth(0, 1), "sinks"_a = nb::none(),
             "borrows"_a = false)
        .def("norm", norm, "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, out)
        .def("activate", activate_gates, "gate"_a, "up"_a.none(), "activation"_a, "threshold"_a,
             out)
        .def("decode", decode<uint16_t>, "layers"_a, out, "sparse"_a, "caches"_a.noconvert(),
             "position"_a)
        .def("decode", decode<int8_t>, "layers"_a, out, "sparse"_a, "caches"_a.noconvert(),
             "position"_a)
        .def("start_timing", start_timing)
        .def("stop_timing", stop_timing)
        .def("read", hotcold::read, "x"_a);
}
