// The Python module. Every shape and index is checked here, and all work runs without the GIL.
#include <nanobind/stl/tuple.h>

#include "bind_attention.h"
#include "bind_experts.h"
#include "bind_preparing.h"
#include "bind_recurrent.h"
#include "bind_rows.h"
#include "mapping_guard.h"

using namespace nb::literals;

namespace hotcold {
namespace {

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
    rows.require_dot(bias);
    const int tokens = tokens_of(x, rows.length, out, rows.count);
    require(!selected || (selected->shape(0) == out.shape(0) && selected->shape(1) == out.shape(1)),
            "the selection must have the output's shape");
    Running running(cpu);
    dot(cpu, rows, bias ? bias->data() : nullptr, x.data(), tokens,
        selected ? selected->data() : nullptr, cpu.method, out.data());
}

void look_up_rows(Cpu& cpu, const OwnedRows& rows, std::vector<int> which, Output out) {
    require(rows.format == Format::rotated, "only rotated rows are looked up natively");
    require(out.shape(0) == which.size() && out.shape(1) == size_t(rows.length),
            "the output has the wrong shape");
    require(which.size() <= kMostSize, "too many tokens");
    for (const int r : which) require(r >= 0 && r < rows.count, "there is no such row");
    Running running(cpu);
    look_up(cpu, rows, which.data(), int(which.size()), out.data());
}

void norm(Cpu& cpu, Input x, Vector weight, std::optional<Vector> bias, float eps, Output out) {
    const Norm view = norm_of(weight, bias, eps);
    const int tokens = tokens_of(x, view.size, out, view.size);
    Running running(cpu);
    normalize(cpu, view, {x.data(), view.size}, 1, tokens, out.data(), view.size);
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
    // An output that was converted would be a copy, and its results lost.
    const auto out = "out"_a.noconvert();
    nb::class_<Cpu> cpu_class(module, "Cpu");
    nb::class_<Program> program = bind_program(module, cpu_class);
    bind_elementwise(program);
    bind_attention(cpu_class, program);
    bind_scattered(module, cpu_class, program);
    bind_recurrent(module, cpu_class, program);
    bind_experts(module, cpu_class, program);
    bind_preparing(cpu_class);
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
        .def("look_up", look_up_rows, "rows"_a, "which"_a, out)
        .def("project", project, "site"_a, "x"_a, "threshold"_a, "limit"_a, "sparse"_a, out,
             "add"_a, "fine"_a = 0.0f)
        .def("norm", norm, "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, out)
        .def("activate", activate_gates, "gate"_a, "up"_a.none(), "activation"_a, "threshold"_a,
             out)
        .def("start_timing", start_timing)
        .def("stop_timing", stop_timing)
        .def("read", hotcold::read, "x"_a);
}
