#include "isa/avx2.h"
// The rest is written once, over the vector type of the header above.
#include "isa/table.h"

const hotcold::Kernels hotcold::kAvx2 = hotcold::make_table("avx2");
