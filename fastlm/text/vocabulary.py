"""Training a tokenizer for each model. The same text always gives the same tokenizer."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

END_OF_TEXT = "<|endoftext|>"
PAD, UNKNOWN, CLS, SEP, MASK = BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def train_byte_pairs(texts: Sequence[str], size: int) -> Tokenizer:
    """GPT's byte-level BPE, which can spell any text."""
    tokenizer = Tokenizer(models.BPE())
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
    tokenizer = _splitting_words(models.WordPiece(draft.get_vocab(), unk_token=UNKNOWN))
    tokenizer.add_special_tokens(list(BERT_SPECIALS))
    tokenizer.post_processor = processors.BertProcessing(
        (SEP, tokenizer.token_to_id(SEP)), (CLS, tokenizer.token_to_id(CLS))
    )
    tokenizer.decoder = decoders.WordPiece()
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
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer
