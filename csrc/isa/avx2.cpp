#include "isa/avx2.h"

#include "isa/avx2_dot.h"
#include "isa/avx2_matmul.h"
#include "isa/avx2_mxfp4.h"
#include "isa/avx2_source.h"
#include "isa/avx2_trellis.h"
// The rest is written once, over the vector type of the headers above.
#include "isa/trellis_axpy.h"
#include "isa/trellis_dot.h"
// This gathers them all.
#include "isa/table.h"

const hotcold::Kernels hotcold::kAvx2 = hotcold::make_table("avx2", {narrow_span, multiply_spans});
