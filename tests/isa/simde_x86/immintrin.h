// Stands in for the compiler's header, so that AVX-512 code runs on any processor, through SIMDe.
#pragma once

#define SIMDE_NO_INLINE  // inlined, it takes a minute to compile
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7.4 gives this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It has these four conversions only for 256 bits.
template <class Out, class In, class HalfOut, class HalfIn>
static Out in_halves(In x, HalfOut (*convert)(HalfIn)) {
    HalfIn halves[2];
    __builtin_memcpy(halves, &x, sizeof halves);
    const HalfOut converted[2] = {convert(halves[0]), convert(halves[1])};
    Out out;
    __builtin_memcpy(&out, converted, sizeof out);
    return out;
}

#ifndef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(x) in_halves<__m512>(x, simde_mm256_cvtepi32_ps)
#endif
#ifndef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32(x) in_halves<__m512i>(x, simde_mm256_cvtps_epi32)
#endif
#ifndef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32(x) in_halves<__m512i>(x, simde_mm256_cvtepi16_epi32)
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) in_halves<__m512>(x, simde_mm256_cvtph_ps)
#endif
