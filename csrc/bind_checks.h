// What every binding needs: the types of arrays, checks of arguments, and the lock for a call.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "operators.h"

namespace nb = nanobind;

namespace hotcold {

template <class T, size_t Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Input = Array<const float, 2>;
using Strided = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using Bytes = Array<const uint8_t, 2>;
using Output = Array<float, 2>;

// Limits that keep every count of tasks, rows and positions within an int.
constexpr size_t kMostSize = 1 << 22, kMostElements = 1 << 30;

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

inline int size_of(size_t size) {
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

// Checks that x is (tokens, inputs) and out is (tokens, outputs). Returns tokens.
template <class Tokens>
int tokens_of(const Tokens& x, size_t inputs, const Output& out, size_t outputs) {
    require(x.shape(1) == inputs, "the input has the wrong width");
    require(out.shape(0) == x.shape(0) && out.shape(1) == outputs,
            "the output has the wrong shape");
    require(x.shape(0) <= kMostSize && x.size() + out.size() <= kMostElements, "too many tokens");
    return int(x.shape(0));
}

struct Running {
    explicit Running(Cpu& cpu) : lock(cpu.mutex) {}
    nb::gil_scoped_release release;
    std::lock_guard<std::mutex> lock;
};

inline Norm norm_of(const Vector& weight, const std::optional<Vector>& bias, float eps) {
    require(!bias || bias->size() == weight.size(), "the bias must have the weight's size");
    return {weight.data(), bias ? bias->data() : nullptr, size_of(weight.size()), eps};
}

inline Gates gates_of(const std::string& name, float threshold, size_t size) {
    const auto activation = named<Activation>(
        name, {"silu", "gelu", "gelu_tanh", "relu", "relu2", "drelu", "sigmoid", "clamped_glu"},
        "unknown activation");
    return {activation, threshold, size_of(size)};
}

}  // namespace hotcold
