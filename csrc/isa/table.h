// Gathers one instruction set's kernels. Its own header comes first.
#pragma once

#include "isa/attend.h"
#include "isa/delta.h"
#include "isa/float_rows.h"
#include "isa/mamba.h"
#include "isa/mxfp4.h"
#include "isa/scattered.h"
#include "isa/vectors.h"
#include "isa/viterbi.h"

namespace hotcold {
namespace {

constexpr Kernels make_table(const char* name, SourceKernels source = {}) {
    return {name,
            {float_axpy<F16>, float_matmul<F16>, f16_dot},
            {float_axpy<Q4_0>, float_matmul<Q4_0>, q4_0_dot},
            {nibble_axpy, nibble_matmul, nibble_to_floats, nibble_dot},
            select_rows,
            group_peaks,
            round_groups,
            hadamard,
            rescale,
            normalize,
            activate,
            store_halves,
            store_bytes,
            mix_head,
            {score<uint16_t>, weigh<uint16_t>},
            {score<int8_t>, weigh<int8_t>},
            exponentiate,
            {{scattered_dot<uint16_t>, scattered_sum<uint16_t>},
             {scattered_dot<int8_t>, scattered_sum<int8_t>}},
            soften,
            read_floats,
            convolve,
            {inner_product, delta_rule},
            mamba_scan,
            {mxfp4_axpy, mxfp4_matmul, mxfp4_to_floats, nullptr},
            {trellis_axpy, trellis_dot, trellis_decode, trellis_encode},
            source};
}

}  // namespace
}  // namespace hotcold
