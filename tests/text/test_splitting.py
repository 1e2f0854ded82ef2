import pytest

from fastlm.text.splitting import documents, hold_out


def test_blank_lines_end_documents_and_lines_and_punctuation_end_sentences():
    text = '\nHe said "Go." It is 3.5 m!\nNo stop\n \n\n气和玉烛，睿化。缇管？\n'
    assert documents(text) == [['He said "Go."', "It is 3.5 m!", "No stop"], ["气和玉烛，睿化。", "缇管？"]]


@pytest.mark.parametrize("unit", ["a line\n", "A sentence. ", "一句话。", "no punctuation "])
def test_the_last_tenth_is_held_out_and_nothing_is_lost(unit):
    texts = [unit * 1000, unit * 500]
    kept, held = hold_out(texts)
    assert [start + end for start, end in zip(kept, held, strict=True)] == texts
    assert [len(end) // len(unit) for end in held] == pytest.approx([100, 50], abs=1)


def test_of_one_sentence_texts_every_tenth_is_held_out_whole():
    texts = [f"text {number:03}" for number in range(100)]
    kept, held = hold_out(texts)
    assert len(held) == 10
    assert sorted(kept + held) == texts
