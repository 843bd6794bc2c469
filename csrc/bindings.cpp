// The Python module. Every shape and index is checked here, and all work runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>

#include "operators.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotcold {
namespace {

template <class T, size_t Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Input = Array<const float, 2>;
using Strided = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Bytes = Array<const uint8_t, 2>;
using Output = Array<float, 2>;

// Limits that keep every count of tasks, rows and positions within an int.
constexpr size_t kMostSize = 1 << 22, kMostElements = 1 << 30;

void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

int size_of(size_t size) {
    require(size >= 1 && size <= kMostSize, "a size is zero or too large");
    return int(size);
}

// The member of an enum whose members have these names, in order.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names, const char* message) {
    const auto found = std::find(names.begin(), names.end(), name);
    require(found != names.end(), message);
    return Enum(found - names.begin());
}

// The largest magnitude among `count` float16s that lie `stride` bytes apart.
float largest_half(const uint8_t* first, size_t count, size_t stride) {
    int bits = 0;
    for (size_t i = 0; i < count; ++i, first += stride)
        bits = std::max(bits, first[0] | (first[1] & 0x7F) << 8);
    if (bits >= 0x7C00) return NAN;
    return bits < 0x400 ? std::ldexp(float(bits), -24)
                        : std::ldexp(float(0x400 | (bits & 0x3FF)), (bits >> 10) - 25);
}

// Checks that x is (tokens, inputs) and out is (tokens, outputs). Returns tokens.
template <class Tokens>
int tokens_of(const Tokens& x, size_t inputs, const Output& out, size_t outputs) {
    require(x.shape(1) == inputs, "the input has the wrong width");
    require(out.shape(0) == x.shape(0) && out.shape(1) == outputs,
            "the output has the wrong shape");
    require(x.shape(0) <= kMostSize && x.size() + out.size() <= kMostElements, "too many tokens");
    return int(x.shape(0));
}

// The view, with the arrays that it points into kept alive.
struct OwnedRows : Rows {
    OwnedRows(const std::string& name, size_t row_length, Bytes bytes, Vector row_scales,
              Vector column_scales, Bytes low_of_six, Bytes low_of_five)
        : Rows(),
          bytes_(bytes),
          thin6_(low_of_six),
          thin5_(low_of_five),
          scales_(row_scales),
          columns_(column_scales) {
        format = named<Format>(name, {"f16", "q4_0", "q4_0_t", "rotated"}, "unknown row format");
        const bool rotated = format == Format::rotated, transposed = format == Format::q4_0_t;
        length = size_of(row_length);
        padded = round_up(length, nibbles() ? 64 : 32);
        row_bytes = padded / 32 * (nibbles() ? 16 : format == Format::f16 ? 64 : 18);
        require(bytes.shape(1) == row_bytes,
                "the rows do not have the bytes that their length needs");
        const int stored = size_of(bytes.shape(0));
        require(!transposed || stored % (kGroup + 4) == 0, "q4_0_t rows come in whole groups");
        count = rotated      ? size_of(row_scales.size())
                : transposed ? stored / (kGroup + 4) * kGroup
                             : stored;
        wide = rotated ? stored - count : 0;
        six = thin_rows(low_of_six, 2), five = thin_rows(low_of_five, 1);
        thin6 = low_of_six.data(), thin5 = low_of_five.data();
        for (const int end : {wide, wide + six, refined()})
            require(end == count || (end >= 0 && end < count && end % kGroup == 0),
                    "rows of each width must end with whole groups, or with the matrix");
        require(!rotated || column_scales.size() == size_t(padded),
                "wrong number of column scales");
        require(format == Format::f16 || padded / kGroup <= kMostWeight, "the rows are too long");
        data = bytes.data(), scales = rotated ? row_scales.data() : nullptr,
        columns = column_scales.data();
        if (format == Format::q4_0) top = largest_half(data, bytes.size() / 18, 18);
        if (transposed) top = largest_half(row(count), size_t(count / kGroup) * padded, 2);
    }

    void require_summable() const {
        require(!nibbles() || ceil_div(count, kGroup) + 16 * ceil_div(wide, kGroup) <= kMostWeight,
                "too many rows for an exact sum");
    }

private:
    int thin_rows(const Bytes& plane, int bits) const {
        if (plane.shape(0) == 0) return 0;
        require(format == Format::rotated, "only rotated rows have thin planes");
        require(plane.shape(1) == plane_bytes(bits),
                "a thin plane does not have the bytes that its length needs");
        return size_of(plane.shape(0));
    }

    Bytes bytes_, thin6_, thin5_;
    Vector scales_, columns_;
};

struct Site {
    Site(const OwnedRows& matrix, Array<const int32_t, 1> inputs, Vector centres, Vector row_norms,
         Vector biases)
        : rows(matrix),
          order(inputs.data(), inputs.data() + inputs.size()),
          centre(centres),
          norms(row_norms),
          bias(biases) {
        const size_t count = rows.count;
        rows.require_summable();
        require(order.size() == count && centre.size() == count && norms.size() == count,
                "order, centre and norms need one entry a row");
        require(bias.size() == size_t(rows.length), "the bias needs one entry a column");
        for (int32_t input : order)
            require(input >= 0 && input < rows.count, "an input index is out of range");
    }

    // A cutoff is a threshold, a limit and a fine threshold.
    Selector selector(const std::array<float, 3>& cutoff, const bool* sparse) const {
        return {order.data(), centre.data(), norms.data(), cutoff[0], cutoff[1], sparse, cutoff[2]};
    }

    OwnedRows rows;
    std::vector<int32_t> order;  // a copy, so that it cannot change after the check
    Vector centre, norms, bias;
};

struct Running {
    explicit Running(Cpu& cpu) : lock(cpu.mutex) {}
    nb::gil_scoped_release release;
    std::lock_guard<std::mutex> lock;
};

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
    require(rows.format != Format::q4_0_t, "q4_0_t rows can only be summed");
    require(!bias || bias->size() == size_t(rows.count), "the bias needs one entry a row");
    const int tokens = tokens_of(x, rows.length, out, rows.count);
    require(!selected || (selected->shape(0) == out.shape(0) && selected->shape(1) == out.shape(1)),
            "the selection must have the output's shape");
    Running running(cpu);
    dot(cpu, rows, bias ? bias->data() : nullptr, x.data(), tokens,
        selected ? selected->data() : nullptr, cpu.method, out.data());
}

Heads heads_of(const Vector& frequencies, size_t keys, size_t width, size_t window, float cap) {
    const int size = size_of(2 * frequencies.size());
    require(size % 8 == 0, "the head size must be a multiple of 8");
    require(size_of(width) % (size_t(size) * size_of(keys)) == 0,
            "the query heads do not fit the cache's heads");
    return {int(width) / size,
            int(keys),
            size,
            frequencies.data(),
            window && window < 2 * kMostSize ? int(window) : int(2 * kMostSize),
            cap};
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

size_t qkv_width(const Heads& heads) { return size_t(heads.queries + 2 * heads.keys) * heads.size; }

template <class Cell>
void attend(Cpu& cpu, Input qkv, Vector frequencies, Array<Cell, 4> cache, size_t start, Output out,
            size_t window, float cap) {
    const Heads heads = heads_of(frequencies, cache.shape(1), out.shape(1), window, cap);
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

Gates gates_of(const std::string& name, float threshold, size_t size) {
    const auto activation = named<Activation>(
        name, {"silu", "gelu", "gelu_tanh", "relu", "relu2", "drelu"}, "unknown activation");
    return {activation, threshold, size_of(size)};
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
               size_t window, float cap, const std::string& activation, float threshold)
        : Layer(),
          norms_(std::move(norm_arrays)),
          sites_(std::move(matrices)),
          frequencies_(frequencies) {
        require(norms_.size() == 2 && sites_.size() == 4, "a layer has two norms and four sites");
        for (int i = 0; i < 2; ++i) norms[i] = norm_of(norms_[i].first, norms_[i].second, eps);
        for (int i = 0; i < 4; ++i)
            sites[i] = {&sites_[i].rows, sites_[i].selector(cutoffs[i], nullptr),
                        sites_[i].bias.data()};
        const Rows &qkv = sites_[0].rows, &out = sites_[1].rows, &up = sites_[2].rows,
                   &down = sites_[3].rows;
        heads = heads_of(frequencies, keys, out.count, window, cap);
        gates = gates_of(activation, threshold, down.count);
        for (int width : {norms[1].size, qkv.count, out.length, up.count, down.length})
            require(width == norms[0].size, "the layer's widths differ");
        require(size_t(qkv.length) == qkv_width(heads), "QKV does not fit the heads");
        require(up.length == down.count || up.length == 2 * down.count, "the FFN's halves differ");
    }
    OwnedLayer(const OwnedLayer&) = delete;

private:
    std::vector<NormArrays> norms_;
    std::vector<Site> sites_;
    Vector frequencies_;
};

// Returns the number of weights skipped.
template <class Cell>
int64_t decode(Cpu& cpu, const OwnedLayer& layer, Output hidden, bool sparse, Array<Cell, 4> cache,
               size_t position) {
    require(hidden.shape(0) == 1 && hidden.shape(1) == size_t(layer.norms[0].size),
            "the hidden state must be one token of the layer's width");
    const Cache view = cache_of(cache, layer.heads, position, 1);
    Running running(cpu);
    const int64_t before = cpu.weights_skipped;
    run_layer(cpu, layer, hidden.data(), sparse, int(position), view);
    return cpu.weights_skipped - before;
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
    nb::class_<OwnedRows>(module, "Rows")
        .def(nb::init<const std::string&, size_t, Bytes, Vector, Vector, Bytes, Bytes>());
    nb::class_<Site>(module, "Site")
        .def(nb::init<const OwnedRows&, Array<const int32_t, 1>, Vector, Vector, Vector>());
    nb::class_<OwnedLayer>(module, "Layer")
        .def(nb::init<std::vector<NormArrays>, float, std::vector<Site>,
                      std::array<std::array<float, 3>, 4>, Vector, size_t, size_t, float,
                      const std::string&, float>());
    // An output that was converted would be a copy, and its results lost.
    const auto out = "out"_a.noconvert();
    nb::class_<Cpu>(module, "Cpu")
        .def("__init__", make_cpu)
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
        .def("project", project, "site"_a, "x"_a, "threshold"_a, "limit"_a, "sparse"_a, out,
             "add"_a, "fine"_a = 0.0f)
        .def("attend", attend<uint16_t>, "qkv"_a, "frequencies"_a, "cache"_a.noconvert(), "start"_a,
             out, "window"_a = 0, "cap"_a = 0.0f)
        .def("attend", attend<int8_t>, "qkv"_a, "frequencies"_a, "cache"_a.noconvert(), "start"_a,
             out, "window"_a = 0, "cap"_a = 0.0f)
        .def("norm", norm, "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, out)
        .def("activate", activate_gates, "gate"_a, "up"_a.none(), "activation"_a, "threshold"_a,
             out)
        .def("decode", decode<uint16_t>, "layer"_a, out, "sparse"_a, "cache"_a.noconvert(),
             "position"_a)
        .def("decode", decode<int8_t>, "layer"_a, out, "sparse"_a, "cache"_a.noconvert(),
             "position"_a)
        .def("read", hotcold::read, "x"_a);
}
