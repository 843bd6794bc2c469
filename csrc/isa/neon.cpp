#include "isa/neon.h"

#include "isa/neon_mxfp4.h"
#include "isa/neon_nibbles.h"
#include "isa/neon_trellis.h"
// The rest is written once, over the vector types of the headers above.
#include "isa/quads.h"
#include "isa/trellis_axpy.h"
#include "isa/trellis_dot.h"
// This gathers them all.
#include "isa/table.h"

const hotcold::Kernels hotcold::kNeon = hotcold::make_table("neon");
