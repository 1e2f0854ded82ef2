import pytest

import fastlm
from fastlm.inference import TruncationWarning
from fastlm.inference.finetuned.encoding import Encoder
from fastlm.text.tasks.examples import Example
from fastlm.text.tasks.task import Task

START, DELIMITER, EXTRACT = DELIMITERS = (1001, 1002, 1003)


@pytest.fixture
def encoder(base):
    def encoder(model, kind, max_length=24):
        delimiters = DELIMITERS if model == "gpt" else ()
        task = Task(kind=kind, texts=(), label="y", max_length=max_length, delimiters=delimiters)
        return Encoder(task, None if model == "elmo" else fastlm.load(base(model)).tokenizer)

    return encoder


def test_gpt_reads_its_papers_inputs(encoder):
    def rows(kind, example):
        return [row.ids for row in encoder("gpt", kind)([example])[0].rows]

    a, b, c = (encoder("gpt", "pairs").tokenizer.encode(text).ids for text in ("so great", "awful", "Oslo"))
    ab, ba, ac = ([START, *x, DELIMITER, *y, EXTRACT] for x, y in ((a, b), (b, a), (a, c)))
    assert rows("classification", Example(("so great",))) == [[START, *a, EXTRACT]]
    assert rows("pairs", Example(("so great", "awful"))) == [ab]
    assert rows("similarity", Example(("so great", "awful"))) == [ab, ba]
    assert rows("choice", Example(("so great",), ("awful", "Oslo"))) == [ab, ac]


def test_bert_reads_a_pair_as_its_tokenizer_lays_it_out(encoder):
    encode, pair = encoder("bert", "similarity", 8), ("the film was so very great", "awful")
    with pytest.warns(TruncationWarning, match="1 text was cut"):
        (row,) = encode([Example(pair)])[0].rows
    encode.tokenizer.enable_truncation(8)
    expected = encode.tokenizer.encode(*pair)
    assert row == (expected.ids, expected.type_ids)


@pytest.mark.parametrize("model", ["bert", "gpt", "elmo"])
@pytest.mark.parametrize("max_length", [3, 7, 100])
def test_windows_tag_every_word_once(encoder, model, max_length):
    words = ("\u200b", "the", "filmthenthefilmthen", "Oslo", "😂", "\u200b") * 3
    items = encoder(model, "tagging", max_length)([Example(words, target=list(range(len(words))))])
    assert [tag for item in items for tag in item.target] == list(range(len(words)))
    assert all(max(item.places) < item.tokens <= max_length for item in items)
    tokenizer = encoder(model, "tagging").tokenizer
    read = {
        n: item.rows[0].ids[place]
        for item in items
        for n, place in zip(item.target, item.places, strict=True)
    }
    assert (tokenizer.decode([read[9]]).strip() if tokenizer else read[9]) == "Oslo"


def test_windows_point_at_the_answer_or_at_their_first_token(encoder):
    encode, context = encoder("bert", "span", 12), "the film " * 8 + "New Oslo" + " it was" * 8
    items = encode([Example(("where", context), target=[(72, 80)])])
    spans = {encode.tokenizer.decode(x.rows[0].ids[x.target[0] : x.target[1] + 1], False) for x in items}
    assert spans == {"[CLS]", "New Oslo"}
