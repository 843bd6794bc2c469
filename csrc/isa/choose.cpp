#include "kernels.h"

#ifdef HOTCOLD_AVX2
#include <cpuid.h>
#endif
#if defined(HOTCOLD_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hotcold {
namespace {

#ifdef HOTCOLD_AVX2
// __builtin_cpu_supports also asks whether the operating system saves the registers.
bool has_avx2() {
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

#ifdef HOTCOLD_AVX512
bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef HOTCOLD_NEON
bool has_dot_products() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & 1 << 20;  // HWCAP_ASIMDDP, which older C libraries do not name
#elif defined(__APPLE__)
    return true;  // every Arm Mac has them
#else
    return false;
#endif
}
#endif

struct Tables {
    Tables() {
        const Kernels** next = list;
#ifdef HOTCOLD_AVX512
        static Kernels avx512 = kAvx2;
        avx512.name = "avx512", avx512.nibbles = kAvx512Nibbles;
        avx512.trellis.axpy = kAvx512TrellisAxpy;
        if (has_avx512()) *next++ = &avx512;
#endif
#ifdef HOTCOLD_AVX2
        if (has_avx2()) *next++ = &kAvx2;
#endif
#ifdef HOTCOLD_NEON
        if (has_dot_products()) *next++ = &kNeon;
#endif
        *next = &kPortable;
    }

    const Kernels* list[4] = {};
};

}  // namespace

const Kernels* const* available_kernels() {
    static const Tables tables;
    return tables.list;
}

}  // namespace hotcold
