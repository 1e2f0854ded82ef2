"""Training ELMo, GPT and BERT on text."""

from fastlm.training.pretrain import Report, train, train_on_texts
from fastlm.training.recipes import RECIPES, Recipe

__all__ = ["RECIPES", "Recipe", "Report", "train", "train_on_texts"]
