// This instruction set's entry points.
#include "../kernels.h"

namespace fastlm::FASTLM_ISA {

#define FASTLM_ADDRESS(name, ...) &name,
extern const Kernels kKernels = {FASTLM_KERNELS(FASTLM_ADDRESS)};

}  // namespace fastlm::FASTLM_ISA
