// Picks the instruction set from the compiler's flags. A build may define:
//   OVL_VECTOR_BYTES   the register width (16, 32 or 64) in place of the target's own
//   OVL_NO_INTRINSICS  to use only generic vector extensions, as on processors other than x86
//   OVL_NO_LIBMVEC     to call libm on each lane in place of glibc's vector functions

#ifndef OVL_SIMD_TARGET_H_
#define OVL_SIMD_TARGET_H_

#if defined(__x86_64__) && !defined(OVL_NO_INTRINSICS)
#define OVL_SSE2
#ifdef __SSE4_1__
#define OVL_SSE4
#endif
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define OVL_AVX2
#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define OVL_AVX512
#endif
#endif
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define OVL_FMA
#endif

#ifdef OVL_SSE4
#include <smmintrin.h>
#elif defined(OVL_SSE2)
#include <emmintrin.h>
#endif

#ifdef OVL_AVX2
// GCC 12 warns about the undefined registers in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#if __GNUC__ > 14 || __clang_major__ > 14 || defined(_IMMINTRIN_H_INCLUDED) || \
    defined(__IMMINTRIN_H)
#include <immintrin.h>
#else
// Parsing all of <immintrin.h> takes longer than compiling a kernel. Its parts check for its guard
// (GCC's, then Clang's), and need this order.
// clang-format off
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#include <f16cintrin.h>
#ifdef OVL_AVX512
#include <avx512fintrin.h>
typedef unsigned int __mmask32;  // GCC declares it in a large part that is otherwise unused here.
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#endif
#undef __IMMINTRIN_H
#undef _IMMINTRIN_H_INCLUDED
// clang-format on
#endif
#pragma GCC diagnostic pop
#endif

namespace ovl {

#if defined(OVL_VECTOR_BYTES)
constexpr int kVectorBytes = OVL_VECTOR_BYTES;
#elif defined(OVL_AVX512)
constexpr int kVectorBytes = 64;
#elif defined(OVL_AVX2)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

static_assert(kVectorBytes == 16 || kVectorBytes == 32 || kVectorBytes == 64);
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "lanes are resized by shuffling bytes");

}  // namespace ovl

#endif  // OVL_SIMD_TARGET_H_
