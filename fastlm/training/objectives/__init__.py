"""What each model learns from plain text."""

from fastlm.training.objectives.base import Objective
from fastlm.training.objectives.bert import MaskedPairs
from fastlm.training.objectives.elmo import BothDirections
from fastlm.training.objectives.gpt import NextToken

OBJECTIVES: dict[str, type[Objective]] = {"elmo": BothDirections, "gpt": NextToken, "bert": MaskedPairs}
