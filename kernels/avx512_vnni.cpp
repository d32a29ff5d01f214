// The path for AVX-512 VNNI.
#include "avx512_vnni.h"
#include "simd/definitions.h"

const stow::Path stow::kAvx512Vnni = {"avx512_vnni", quantize, multiply, kFloatRows, kSteps};
