// Calls that the vendor's operators reject obscurely, or answer wrongly with no error.
#pragma once

#include <string>

#include "common/calls.h"

namespace deepnorm::ascend {

// Why one group of a call cannot run on `soc`, or "" if it can. An unknown SoC may try.
std::string Refusal(const std::string& soc, const Call& call);

// Whether the kernels read and write each row in whole 32-byte units, so past a tensor's end.
bool OverrunsTensors(const std::string& soc);

// Whether DeepNorm's forward writes y alone, and leaves mean and rstd as they were.
bool OmitsStatistics(const std::string& soc);

}  // namespace deepnorm::ascend
