#include "isa/avx512.h"

#include "isa/avx512_trellis.h"
// The rest is written once, over the vector types of the headers above.
#include "isa/quads.h"
#include "isa/trellis_axpy.h"

const hotcold::NibbleKernels hotcold::kAvx512Nibbles = {nibble_axpy, nibble_matmul,
                                                        nibble_to_floats, nibble_dot};
const decltype(hotcold::TrellisKernels::axpy) hotcold::kAvx512TrellisAxpy = trellis_axpy;
