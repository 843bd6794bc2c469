#include "bind_recurrent.h"

#include "delta.h"
#include "mamba.h"
#include "ngram.h"

namespace hotcold {
namespace {

Convolution convolution_of(const Input& weights, const std::optional<Vector>& bias) {
    require(weights.shape(0) <= kMostTaps, "the convolution is too long");
    require(!bias || bias->size() == weights.shape(1), "the bias needs one entry a channel");
    return {weights.data(), bias ? bias->data() : nullptr, size_of(weights.shape(0)),
            size_of(weights.shape(1))};
}

// The size of a key, given that the channels hold `values`, and so many keys and as many queries.
int key_size(const Convolution& convolution, size_t values, int keys) {
    const int rest = convolution.channels - size_of(values);
    require(rest > 0 && rest % (2 * keys) == 0, "the convolution does not fit the heads");
    return rest / (2 * keys);
}

// The views, with what they point into kept alive.
struct OwnedDelta : Delta {
    OwnedDelta(size_t heads_of_keys, Input filters, Vector biases, Vector scales, Vector weight,
               float eps, bool sigmoid)
        : Delta(), filters_(filters), vectors_{biases, scales, weight} {
        convolution = convolution_of(filters, std::nullopt);
        key_heads = size_of(heads_of_keys), value_heads = size_of(biases.size());
        value_dim = size_of(weight.size());
        key_dim = key_size(convolution, size_t(value_heads) * value_dim, key_heads);
        require(scales.size() == biases.size(), "the decay needs a bias and a scale for each head");
        require(value_heads % key_heads == 0, "the value heads cannot share the key heads");
        require(key_dim % 8 == 0 && value_dim % 8 == 0, "the head sizes must be multiples of 8");
        require(snapshot_floats() <= kMostElements, "the recurrent state is too large");
        decay_bias = biases.data(), decay_scale = scales.data();
        norm = {weight.data(), nullptr, value_dim, eps}, sigmoid_gates = sigmoid;
    }

private:
    Input filters_;
    std::vector<Vector> vectors_;
};

struct OwnedMamba : Mamba {
    // A `most` of 0 stands for no limit.
    OwnedMamba(size_t group_count, Input filters, Vector filter_bias, Vector biases, Vector scales,
               Vector skips, Vector weight, float norm_eps, float least, float most)
        : Mamba(), filters_(filters), vectors_{filter_bias, biases, scales, skips, weight} {
        convolution = convolution_of(filters, filter_bias);
        groups = size_of(group_count), heads = size_of(biases.size());
        head_dim = size_of(weight.size()) / heads;
        state_size = key_size(convolution, weight.size(), groups);
        least_step = least, most_step = most == 0 ? INFINITY : most;
        require(scales.size() == biases.size() && skips.size() == biases.size(),
                "each head needs a step bias, a decay scale and a skip");
        require(weight.size() == size_t(values()), "the norm does not fit the heads");
        require(heads % groups == 0, "the heads do not divide into the groups");
        require(head_dim % 8 == 0 && state_size % 8 == 0,
                "the sizes of heads and states must be multiples of 8");
        require(0 <= least_step && least_step <= most_step, "the step's limits are out of order");
        require(snapshot_floats() <= kMostElements, "the recurrent state is too large");
        step_bias = biases.data(), decay_scale = scales.data(), skip = skips.data();
        norm = weight.data(), eps = norm_eps;
    }

private:
    Input filters_;
    std::vector<Vector> vectors_;
};

struct OwnedNGram : NGram {
    OwnedNGram(size_t stream_count, size_t spacing, Input filters, Vector keys, Vector queries,
               Vector taken, float norm_eps)
        : NGram(), filters_(filters), vectors_{keys, queries, taken} {
        convolution = convolution_of(filters, std::nullopt);
        streams = size_of(stream_count), dilation = size_of(spacing);
        width = convolution.channels / streams;
        require(width % 8 == 0 && values() == convolution.channels,
                "the convolution does not fit the streams");
        for (const Vector& weight : vectors_)
            require(weight.size() == size_t(values()), "a norm does not fit the streams");
        require(snapshot_floats() <= kMostElements, "the recurrent state is too large");
        key_norm = keys.data(), query_norm = queries.data(), convolution_norm = taken.data();
        eps = norm_eps;
    }

private:
    Input filters_;
    std::vector<Vector> vectors_;
};

template <class Mixer>
size_t snapshot_floats(const Mixer& mixer) {
    return mixer.snapshot_floats();
}

template <class Mixer>
void recur_tokens(Cpu& cpu, const Mixer& mixer, Input x, Input rates, std::optional<Vector> before,
                  Array<float, 1> after, Output out) {
    const int tokens = tokens_of(x, mixer.inputs(), out, mixer.values());
    tokens_of(rates, mixer.rates(), out, mixer.values());
    require(tokens > 0, "a step needs a token");
    const size_t floats = mixer.snapshot_floats();
    require(after.size() == floats && (!before || before->size() == floats),
            "a snapshot has the wrong size");
    require(!before || before->data() != after.data(), "a snapshot cannot replace its source");
    Running running(cpu);
    recur(cpu, mixer, x.data(), rates.data(), tokens, before ? before->data() : nullptr,
          after.data(), out.data());
}

template <class Mixer>
void add_recurrence(Program& program, const Mixer& mixer, Columns input, Columns rate_columns,
                    Columns output) {
    require(!program.narrowed, "a mixer needs all of a step's tokens");
    const Place x = whole_place_of(program, input, mixer.inputs());
    const Place rates = whole_place_of(program, rate_columns, mixer.rates());
    const Place out = whole_place_of(program, output, mixer.values());
    const size_t number = program.recurrents.size();
    program.recurrents.push_back({mixer.snapshot_floats(), size_t(x.size), size_t(rates.size)});
    add_operator(program, [=, &mixer](Step& step) {
        const Timed timed(step.cpu, Stage::mixers);
        const Recurrence* own = &step.recurrences[number * step.sequences.size()];
        for (const Sequence& sequence : step.sequences) {
            int t = sequence.rows.first;
            if (own->inputs) {
                std::copy(step.at(x, t), step.at(x, sequence.rows.end()), own->inputs);
                std::copy(step.at(rates, t), step.at(rates, sequence.rows.end()), own->rates);
            }
            const float* before = own->before;
            for (const auto [tokens, after] : own->stops) {
                recur(step.cpu, mixer, step.at(x, t), step.at(rates, t), tokens, before, after,
                      step.at(out, t));
                before = after, t += tokens;
            }
            ++own;
        }
    });
}

template <class Mixer>
void bind_recur(nb::class_<Cpu>& cpu, nb::class_<Program>& program) {
    using namespace nb::literals;
    // An output that was converted would be a copy, and its results lost.
    cpu.def("recur", recur_tokens<Mixer>, "mixer"_a, "x"_a, "rates"_a, "before"_a.none(),
            "after"_a.noconvert(), "out"_a.noconvert());
    program.def("recur", add_recurrence<Mixer>, nb::keep_alive<1, 2>());
}

}  // namespace

void bind_recurrent(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program) {
    using namespace nb::literals;
    nb::class_<OwnedDelta>(module, "Delta")
        .def(nb::init<size_t, Input, Vector, Vector, Vector, float, bool>(), "key_heads"_a,
             "convolution"_a, "decay_bias"_a, "decay_scale"_a, "norm"_a, "eps"_a,
             "sigmoid_gates"_a = false)
        .def_prop_ro("snapshot_floats", snapshot_floats<OwnedDelta>);
    nb::class_<OwnedMamba>(module, "Mamba")
        .def(nb::init<size_t, Input, Vector, Vector, Vector, Vector, Vector, float, float, float>(),
             "groups"_a, "convolution"_a, "convolution_bias"_a, "step_bias"_a, "decay_scale"_a,
             "skip"_a, "norm"_a, "eps"_a, "least_step"_a, "most_step"_a)
        .def_prop_ro("snapshot_floats", snapshot_floats<OwnedMamba>);
    nb::class_<OwnedNGram>(module, "NGram")
        .def(nb::init<size_t, size_t, Input, Vector, Vector, Vector, float>(), "streams"_a,
             "dilation"_a, "convolution"_a, "key_norm"_a, "query_norm"_a, "convolution_norm"_a,
             "eps"_a)
        .def_prop_ro("snapshot_floats", snapshot_floats<OwnedNGram>);
    bind_recur<OwnedDelta>(cpu, program);
    bind_recur<OwnedNGram>(cpu, program);
    bind_recur<OwnedMamba>(cpu, program);
}

}  // namespace hotcold
