"""Text in, results out: `fastlm.load` and what it returns."""

from fastlm.inference.language_model import LanguageModel
from fastlm.inference.loading import load
from fastlm.inference.results import (
    Answer,
    Candidate,
    Classification,
    Correction,
    Edit,
    Entity,
    TruncationWarning,
    WordVectors,
)

__all__ = [
    "Answer",
    "Candidate",
    "Classification",
    "Correction",
    "Edit",
    "Entity",
    "LanguageModel",
    "TruncationWarning",
    "WordVectors",
    "load",
]
