"""ELMo, GPT and BERT, and their checkpoints."""
