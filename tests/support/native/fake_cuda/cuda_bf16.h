#pragma once

#include "../float16.h"

using __nv_bfloat16 = BrainFloat;
inline float __bfloat162float(BrainFloat value) { return value.Value(); }
inline BrainFloat __float2bfloat16_rn(float value) { return BrainFloat::Round(value); }
