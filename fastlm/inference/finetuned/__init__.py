"""Models that `fastlm finetune` makes. Training runs the same encoding and the same modules."""

from fastlm.inference.finetuned.predictor import FineTuned, with_task

__all__ = ["FineTuned", "with_task"]
