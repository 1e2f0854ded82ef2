"""Pretraining and fine-tuning, on one training loop."""

from fastlm.training.pretrain import Report, train, train_on_texts
from fastlm.training.recipes import SIZES, Recipe

__all__ = ["SIZES", "Recipe", "Report", "train", "train_on_texts"]
