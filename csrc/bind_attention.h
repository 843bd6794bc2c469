// Attention's heads and caches as Python gives them, checked.
#pragma once

#include "bind_program.h"

namespace hotcold {

using CacheArray = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;  // uint16 or int8

// For `tokens` more from position `start`.
Cache cache_of(const CacheArray& cache, const CacheShape& shape, size_t start, int tokens);

// For an operator that is about to be added. Returns its number in `Step::caches_of`.
size_t add_cache(Program& program, const CacheShape& shape);

void bind_attention(nb::class_<Cpu>& cpu, nb::class_<Program>& program);
// Indexed and latent attention.
void bind_scattered(nb::module_& module, nb::class_<Cpu>& cpu, nb::class_<Program>& program);

}  // namespace hotcold
