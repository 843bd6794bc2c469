#include "isa/avx2.h"

#include "isa/avx2_dot.h"
// The rest is written once, over the vector type of the headers above.
#include "isa/table.h"

const hotcold::Kernels hotcold::kAvx2 = hotcold::make_table("avx2");
