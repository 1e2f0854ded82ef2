"""Fine-tuning ELMo, GPT and BERT on a table of examples."""

from fastlm.training.finetune.run import Report, finetune

__all__ = ["Report", "finetune"]
