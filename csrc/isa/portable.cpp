#include "isa/portable.h"
// The rest is written once, over the vector type of the header above.
#include "isa/table.h"

const hotcold::Kernels hotcold::kPortable = hotcold::make_table("portable");
