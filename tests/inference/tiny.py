"""Tiny random models with tokenizers that work."""

import string
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LIMIT = 24
WORDS = ["the", "cat", "cot", "sat", "on", "mat", "dog", "where", "is", "苹", "果", ".", "?", ","]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
PIECES += [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
MERGES = [("Ġ", "c"), ("a", "t"), ("Ġc", "at"), ("h", "e"), ("t", "he"), ("Ġ", "the")]
BYTES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", *sorted(ByteLevel.alphabet())]
BYTES += ["".join(pair) for pair in MERGES]
TEXTS = ["the cat sat on the mat.", "dogs", "where is the 苹果, cats?", "the cat", "a b c"]
LONG = "the cat sat on the mat, where is the dog? " * 6


class Saved(NamedTuple):
    folder: Path
    model: Any
    tokenizer: Any


def _tokenizer(family):
    if family == "bert":
        return transformers.BertTokenizer({piece: index for index, piece in enumerate(PIECES)})
    kind = transformers.GPT2Tokenizer if family == "gpt2" else transformers.RobertaTokenizer
    return kind({piece: index for index, piece in enumerate(BYTES)}, MERGES)


def save(architecture, folder, labels=None, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    family = kind.config_class.model_type
    tokenizer = _tokenizer(family)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.4}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": LIMIT + 2 * (family == "roberta")}
    sizes |= {"bos_token_id": 5, "eos_token_id": 5} if family == "gpt2" else {"intermediate_size": 24}
    sizes |= {"id2label": dict(enumerate(labels))} if labels else {}
    model = kind(kind.config_class(**sizes | options)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Saved(folder, model, tokenizer)


def run(saved, *texts, **options):
    """transformers' output for one text or pair."""
    return saved.model(**saved.tokenizer(*texts, return_tensors="pt", **options), output_hidden_states=True)
