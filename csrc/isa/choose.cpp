#include "kernels.h"

#ifdef HOTCOLD_AVX2
#include <cpuid.h>
#endif

namespace hotcold {

const Kernels* const* available_kernels() {
#ifdef HOTCOLD_AVX2
    static const Kernels* const tables[] = {&kAvx2, &kPortable, nullptr};
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    return avx2 ? tables : tables + 1;
#else
    static const Kernels* const tables[] = {&kPortable, nullptr};
    return tables;
#endif
}

}  // namespace hotcold
