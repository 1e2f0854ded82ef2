"""Training a tokenizer for each model. The same text always gives the same tokenizer."""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

END_OF_TEXT = "<|endoftext|>"
PAD, UNKNOWN, CLS, SEP, MASK = BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_ROLES = {
    "bos_token": END_OF_TEXT,
    "eos_token": END_OF_TEXT,
    "pad_token": PAD,
    "unk_token": UNKNOWN,
    "cls_token": CLS,
    "sep_token": SEP,
    "mask_token": MASK,
}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """What a model's folder holds of it. Without the config, transformers would lowercase BERT's input."""
    config = {role: token for role, token in _ROLES.items() if tokenizer.token_to_id(token) is not None}
    inputs = ["input_ids", *(["token_type_ids"] if "sep_token" in config else []), "attention_mask"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **config}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def train_byte_pairs(texts: Sequence[str], size: int) -> Tokenizer:
    """GPT's byte-level BPE, which can spell any text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def train_word_pieces(texts: Sequence[str], size: int) -> Tokenizer:
    """BERT's WordPiece, cased. It holds every character of the text, even where that exceeds `size`."""
    # The trainer numbers word-inner characters in hash order and breaks ties by number. Naming them first,
    # in a draft, fixes their numbers.
    inner = {f"##{character}" for word in train_words(texts, None).get_vocab() for character in word[1:]}
    draft = _splitting_words(models.WordPiece(unk_token=UNKNOWN))
    first = [*BERT_SPECIALS, *sorted(inner)]
    draft.train_from_iterator(
        texts, trainers.WordPieceTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    )
    ids = draft.get_vocab()
    tokenizer = _splitting_words(models.WordPiece(ids, unk_token=UNKNOWN))
    tokenizer.add_special_tokens(list(BERT_SPECIALS))
    tokenizer.post_processor = processors.BertProcessing((SEP, ids[SEP]), (CLS, ids[CLS]))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def characters(alphabet: Sequence[str], for_bert: bool = False) -> Tokenizer:
    """One token a character, white space included."""
    specials = BERT_SPECIALS if for_bert else (END_OF_TEXT, UNKNOWN)
    ids = {token: number for number, token in enumerate([*specials, *alphabet])}
    tokenizer = Tokenizer(models.BPE(ids, [], unk_token=UNKNOWN))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(list(specials))
    tokenizer.decoder = decoders.Fuse()
    if for_bert:
        tokenizer.post_processor = processors.BertProcessing((SEP, ids[SEP]), (CLS, ids[CLS]))
    return tokenizer


def train_words(texts: Sequence[str], size: int | None, markers: Sequence[str] = ()) -> Tokenizer:
    """ELMo's vocabulary: the unknown word, `markers`, then the commonest words (all, if `size` is None)."""
    tokenizer = _splitting_words(models.WordLevel(unk_token=UNKNOWN))
    trainer = trainers.WordLevelTrainer(
        vocab_size=size or 2**31, special_tokens=[UNKNOWN, *markers], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _splitting_words(model: models.Model) -> Tokenizer:
    """A tokenizer whose words end at spaces and punctuation, with each Chinese character a word."""
    tokenizer = Tokenizer(model)
    cleaning = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), cleaning])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer
