// Attention's heads and caches as Python gives them, checked.
#pragma once

#include "bind_program.h"

namespace hotcold {

using CacheArray = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;  // uint16 or int8

// For `tokens` more from position `start`.
Cache cache_of(const CacheArray& cache, const Heads& heads, size_t start, int tokens);

void bind_attention(nb::class_<Cpu>& cpu, nb::class_<Program>& program);

}  // namespace hotcold
