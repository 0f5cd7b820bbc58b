// Everything that an emitted CPU kernel calls: the functions of scalar.h, on scalars and vectors.
//
// Compile with -fwrapv -fno-strict-aliasing -ffp-contract=off, never with -ffast-math, and link
// with -lm. simd/target.h lists the macros that configure it.

#ifndef OVL_SIMD_H_
#define OVL_SIMD_H_

#include "ovl/scalar.h"
#include "ovl/simd/arithmetic.h"
#include "ovl/simd/cast.h"
#include "ovl/simd/mask.h"
#include "ovl/simd/math.h"
#include "ovl/simd/memory.h"
#include "ovl/simd/reduce.h"
#include "ovl/simd/vec.h"

#endif  // OVL_SIMD_H_
