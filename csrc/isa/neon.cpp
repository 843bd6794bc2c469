#include "isa/neon.h"

#include "isa/neon_mxfp4.h"
#include "isa/neon_nibbles.h"
// The rest is written once, over the vector types of the headers above.
#include "isa/quads.h"
#include "isa/table.h"

const hotcold::Kernels hotcold::kNeon = hotcold::make_table("neon");
