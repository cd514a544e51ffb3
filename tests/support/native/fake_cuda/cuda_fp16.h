#pragma once

#include "../float16.h"

using __half = Half;
inline float __half2float(Half value) { return value.Value(); }
inline Half __float2half_rn(float value) { return Half::Round(value); }
