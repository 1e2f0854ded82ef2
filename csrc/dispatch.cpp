#include "dispatch.h"

#include <atomic>
#include <stdexcept>

namespace fastlm {

#define FASTLM_TABLE(isa)        \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
FASTLM_TABLE(baseline)
FASTLM_TABLE(avx2)
FASTLM_TABLE(avx512)
FASTLM_TABLE(avx512_bf16)

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef FASTLM_EMULATE
  const bool has_avx512 = has_avx2, has_bf16 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 =
      has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
#endif
  if (has_bf16) sets.push_back({"avx512_bf16", &avx512_bf16::kKernels});
  if (has_avx512) sets.push_back({"avx512", &avx512::kKernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kKernels});
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

const std::vector<InstructionSet> kSets = detect();
std::atomic<const InstructionSet*> chosen = &kSets.front();

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kSets) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : kSets) {
    if (set.name == name) return chosen.store(&set);
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("this processor has no instruction set '" + name + "'; it has " + names);
}

std::string instruction_set() { return chosen.load()->name; }

const Kernels& kernels() { return *chosen.load()->kernels; }

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace fastlm
