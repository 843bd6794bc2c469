// Gathers one instruction set's kernels. Its own header comes first.
#pragma once

#include "isa/attend.h"
#include "isa/float_rows.h"
#include "isa/vectors.h"

namespace hotcold {
namespace {

constexpr Kernels make_table(const char* name) {
    return {name,
            {float_axpy<F16>, float_matmul<F16>, float_dot<F16>},
            {float_axpy<Q4_0>, float_matmul<Q4_0>, float_dot<Q4_0>},
            {nibble_axpy, nibble_matmul, nibble_to_floats, nibble_dot},
            select_rows,
            group_peaks,
            round_groups,
            hadamard,
            rms_norm,
            gate,
            store_halves,
            attend,
            read_floats};
}

}  // namespace
}  // namespace hotcold
