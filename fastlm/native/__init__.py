"""The only Python that hands pointers to the C++ extension."""

import os

import torch  # noqa: F401  (loaded first, so that the extension shares PyTorch's OpenMP runtime)

from fastlm._C import instruction_set, instruction_sets, use_instruction_set

__all__ = ["instruction_set", "instruction_sets", "use_instruction_set"]

if _forced := os.environ.get("FASTLM_ISA"):
    use_instruction_set(_forced)
