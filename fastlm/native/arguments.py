"""Arguments that several kernels take. Tensors go as they are: the ops have checked how their shapes relate,
and the extension refuses one that is not on the CPU or has gaps in its last axis."""

from torch import Tensor

from fastlm.spec import dropout_terms


def dropout(p: float, seed: Tensor | None) -> tuple[int, int, float] | None:
    return None if seed is None else (int(seed), *dropout_terms(p))
