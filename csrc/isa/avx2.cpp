#include "isa/avx2.h"

#include "isa/avx2_dot.h"
#include "isa/avx2_mxfp4.h"
#include "isa/avx2_shared.h"
// The rest is written once, over the vector type of the headers above.
#include "isa/table.h"

const hotcold::Kernels hotcold::kAvx2 = hotcold::make_table("avx2", hotcold::nibble_shared_axpy);
