// The choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace fastlm {

// Those that this build has and this processor runs, best first.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
std::string instruction_set();
const Kernels& kernels();

bool is_intel();

}  // namespace fastlm
