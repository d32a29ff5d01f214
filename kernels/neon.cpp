// The path for NEON's dot product.
#include "neon.h"
#include "simd/definitions.h"

const stow::Path stow::kNeonDot = {"neon_dot", quantize, multiply, kFloatRows, kSteps};
