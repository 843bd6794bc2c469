#include "isa/avx512.h"
// The rest is written once, over the vector type of the header above.
#include "isa/quads.h"

const hotcold::NibbleKernels hotcold::kAvx512Nibbles = {nibble_axpy, nibble_matmul,
                                                        nibble_to_floats, nibble_dot, nullptr};
