"""A checkpoint's tokenizer, from tokenizer.json or from the older vocabulary files."""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, implementations, processors

Files = Mapping[str, bytes]
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_SPECIALS = {"unk": "[UNK]", "sep": "[SEP]", "cls": "[CLS]", "pad": "[PAD]", "mask": "[MASK]"}


def settings(files: Files, name: str, kind: type = dict) -> Any:
    """One of a model's JSON files, or an empty `kind` if the model has no such file."""
    try:
        value = json.loads(files[name]) if name in files else kind()
    except ValueError as error:
        raise ValueError(f"the model's {name} is damaged: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"the model's {name} is damaged: it should hold a {kind.__name__}")
    return value


def special_token(files: Files, role: str) -> str | None:
    """The token that the files name for a role such as "mask"."""
    named = settings(files, "special_tokens_map.json") | settings(files, "tokenizer_config.json")
    token = named.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def read_tokenizer(files: Files, family: str) -> Tokenizer | None:
    """The tokenizer, set neither to cut nor to pad; None if the files hold none."""
    config = settings(files, "tokenizer_config.json")
    if "tokenizer.json" in files:
        source, build = "tokenizer.json", lambda: Tokenizer.from_buffer(files["tokenizer.json"])
    elif "vocab.txt" in files and family in ("bert", "distilbert"):
        source, build = "vocab.txt", lambda: _word_pieces(files, config)
    elif {"vocab.json", "merges.txt"} <= files.keys() and family in ("gpt2", "roberta"):
        source, build = "vocab.json or merges.txt", lambda: _byte_pairs(files, config, family)
    else:
        return None
    try:
        tokenizer = build()
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"the model's {source} cannot be used: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def word_splitter() -> Tokenizer:
    """Its tokens' offsets are words: they end at spaces and punctuation, and a Chinese character is one."""
    vocabulary = {token: index for index, token in enumerate(_BERT_SPECIALS.values())}
    return _plain(implementations.BertWordPieceTokenizer(vocabulary, lowercase=False))


def _plain(recipe: Any) -> Tokenizer:
    return Tokenizer.from_str(recipe.to_str())


def _word_pieces(files: Files, config: dict[str, Any]) -> Tokenizer:
    if (kind := config.get("tokenizer_class") or "Bert").removesuffix("Fast").removesuffix(
        "Tokenizer"
    ) not in ("Bert", "DistilBert"):
        raise ValueError(f"{kind} is not implemented")
    lines = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
    recipe = implementations.BertWordPieceTokenizer(
        {line.removesuffix("\r"): index for index, line in enumerate(lines)},
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **{f"{role}_token": special_token(files, role) or usual for role, usual in _BERT_SPECIALS.items()},
    )
    return _with_added_tokens(_plain(recipe), files, config)


def _byte_pairs(files: Files, config: dict[str, Any], family: str) -> Tokenizer:
    ids, prefix = settings(files, "vocab.json"), config.get("add_prefix_space", False)
    lines = files["merges.txt"].decode("utf-8-sig").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    tokenizer = _plain(implementations.ByteLevelBPETokenizer(ids, merges, add_prefix_space=prefix))
    if family == "roberta":
        tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>", AddedToken("<mask>", lstrip=True)])
        ends = ("</s>", ids["</s>"]), ("<s>", ids["<s>"])
        tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=prefix)
    elif "<|endoftext|>" in ids:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return _with_added_tokens(tokenizer, files, config)


def _with_added_tokens(tokenizer: Tokenizer, files: Files, config: dict[str, Any]) -> Tokenizer:
    added = {index: {"content": text} for text, index in settings(files, "added_tokens.json").items()}
    added |= {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    for index, token in sorted(added.items()):
        options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
        tokenizer.add_tokens([AddedToken(token["content"], **options)])
        if tokenizer.token_to_id(token["content"]) != index:
            raise ValueError(f"the added token {token['content']!r} does not get its id, {index}")
    return tokenizer
