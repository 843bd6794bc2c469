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
// These ask the processor itself, since __builtin_cpu_supports needs a runtime library that not
// every compiler links.
struct Features {
    explicit Features(unsigned leaf) { __get_cpuid_count(leaf, 0, &a, &b, &c, &d); }
    unsigned a = 0, b = 0, c = 0, d = 0;  // they stay 0 if the processor lacks the leaf
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the operating system saves these registers, as bits of XCR0, when it switches threads.
bool system_saves(unsigned registers) {
    if (!has_all(Features(1).c, bit_OSXSAVE)) return false;
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

bool has_avx2() {
    constexpr unsigned kXmmAndYmm = 0x06;
    return system_saves(kXmmAndYmm) && has_all(Features(1).c, bit_AVX | bit_FMA | bit_F16C) &&
           has_all(Features(7).b, bit_AVX2);
}
#endif

#ifdef HOTCOLD_AVX512
bool has_avx512() {
    constexpr unsigned kMasksAndZmm = 0xe0;
    const Features features(7);
    return has_avx2() && system_saves(kMasksAndZmm) &&
           has_all(features.b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL) &&
           has_all(features.c, bit_AVX512VNNI);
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
