#include "bind_delta.h"

namespace hotcold {
namespace {

void recur_tokens(Cpu& cpu, const OwnedDelta& delta, Input x, Input rates,
                  std::optional<Vector> before, Array<float, 1> after, Output out) {
    const int tokens = tokens_of(x, delta.channels() + delta.values(), out, delta.values());
    tokens_of(rates, 2 * delta.value_heads, out, delta.values());
    require(tokens > 0, "a step needs a token");
    const size_t floats = delta.snapshot_floats();
    require(after.size() == floats && (!before || before->size() == floats),
            "a snapshot has the wrong size");
    require(!before || before->data() != after.data(), "a snapshot cannot replace its source");
    Running running(cpu);
    recur(cpu, delta, x.data(), rates.data(), tokens, before ? before->data() : nullptr,
          after.data(), out.data());
}

}  // namespace

OwnedDelta::OwnedDelta(size_t heads_of_keys, Input filters, Vector biases, Vector scales,
                       Vector weight, float eps)
    : Delta(), filters_(filters), biases_(biases), scales_(scales), weight_(weight) {
    key_heads = size_of(heads_of_keys), value_heads = size_of(biases.size());
    value_dim = size_of(weight.size()), taps = size_of(filters.shape(0));
    require(scales.size() == biases.size(), "the decay needs a bias and a scale for each head");
    require(value_heads % key_heads == 0, "the value heads cannot share the key heads");
    require(taps <= kMostTaps, "the convolution is too long");
    const int of_keys = size_of(filters.shape(1)) - size_of(size_t(value_heads) * value_dim);
    require(of_keys > 0 && of_keys % (2 * key_heads) == 0,
            "the convolution does not fit the heads");
    key_dim = of_keys / (2 * key_heads);
    require(key_dim % 8 == 0 && value_dim % 8 == 0, "the head sizes must be multiples of 8");
    require(snapshot_floats() <= kMostElements, "the recurrent state is too large");
    convolution = filters.data(), decay_bias = biases.data(), decay_scale = scales.data();
    norm = {weight.data(), nullptr, value_dim, eps};
}

void bind_delta(nb::module_& module, nb::class_<Cpu>& cpu) {
    using namespace nb::literals;
    nb::class_<OwnedDelta>(module, "Delta")
        .def(nb::init<size_t, Input, Vector, Vector, Vector, float>(), "key_heads"_a,
             "convolution"_a, "decay_bias"_a, "decay_scale"_a, "norm"_a, "eps"_a)
        .def_prop_ro("snapshot_floats",
                     [](const OwnedDelta& delta) { return delta.snapshot_floats(); });
    // An output that was converted would be a copy, and its results lost.
    cpu.def("recur", recur_tokens, "delta"_a, "x"_a, "rates"_a, "before"_a.none(),
            "after"_a.noconvert(), "out"_a.noconvert());
}

}  // namespace hotcold
