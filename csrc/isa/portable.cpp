#include "isa/portable.h"

#include "isa/portable_mxfp4.h"
#include "isa/portable_trellis.h"
// The rest is written once, over the vector type of the headers above.
#include "isa/table.h"

const hotcold::Kernels hotcold::kPortable = hotcold::make_table("portable");
