// What preparing does with a source's float matrices.
#pragma once

#include "operators.h"

namespace hotcold {

// out (tokens, outputs) = x (tokens, inputs) times the transpose of `matrix` (outputs, inputs),
// plus the bias, which may be null. Each of the two is rounded by about 1e-4 of its RMS. The table
// must have `source` kernels.
void source_product(Cpu& cpu, const float* matrix, int outputs, int inputs, const float* bias,
                    const float* x, int tokens, float* out);

struct StridedMatrix {
    const float* data;
    int length;
    int64_t row_stride, column_stride;  // in floats
};

// out (count, padded) = the rows in `which`, padded with zeros to a multiple of 64, times the
// columns' factors, and Hadamard-transformed.
void rotate_rows(Cpu& cpu, const StridedMatrix& matrix, const int32_t* which, int count,
                 const float* factors, float* out);

}  // namespace hotcold
