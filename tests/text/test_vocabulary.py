from pydoc_data.topics import topics

import pytest

from fastlm.text.vocabulary import train_byte_pairs, train_word_pieces, train_words

TEXTS = [topics["assignment"], "气和玉烛，Café"]


@pytest.mark.parametrize("train", [train_byte_pairs, train_word_pieces, train_words])
def test_the_same_text_gives_the_same_tokenizer(train):
    assert train(TEXTS, 400).to_str() == train(TEXTS, 400).to_str()


@pytest.mark.parametrize("train", [train_byte_pairs, train_word_pieces, train_words])
def test_a_decomposed_accent_reads_as_the_composed_one(train):
    tokenizer = train(TEXTS, 2000)
    assert tokenizer.encode("Cafe\u0301").ids == tokenizer.encode("Café").ids


def test_byte_pairs_spell_text_they_never_saw():
    tokenizer, text = train_byte_pairs(TEXTS, 300), " 睿化\n🙂  x"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_word_pieces_frame_pairs_and_split_chinese():
    tokenizer = train_word_pieces(TEXTS, 400)
    pair = tokenizer.encode("玉烛", "[MASK] the")
    assert pair.tokens == ["[CLS]", "玉", "烛", "[SEP]", "[MASK]", "the", "[SEP]"]
    assert pair.type_ids == [0, 0, 0, 0, 1, 1, 1]
    assert tokenizer.decode(tokenizer.encode("Café").ids) == "Café"
