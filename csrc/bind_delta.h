// A DeltaNet's own weights as Python gives them, checked.
#pragma once

#include "bind_checks.h"
#include "delta.h"

namespace hotcold {

// The view, with what it points into kept alive.
struct OwnedDelta : Delta {
    OwnedDelta(size_t heads_of_keys, Input filters, Vector biases, Vector scales, Vector weight,
               float eps);
    OwnedDelta(const OwnedDelta&) = delete;

private:
    Input filters_;
    Vector biases_, scales_, weight_;
};

void bind_delta(nb::module_& module, nb::class_<Cpu>& cpu);

}  // namespace hotcold
