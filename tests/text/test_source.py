import os

import pytest

from fastlm.text.source import Source


def kept(source):
    return ["".join(text) for text in source.kept()]


@pytest.mark.parametrize("unit", ["a line\n", "A sentence. ", "一句话。", "no punctuation "])
def test_the_last_tenth_is_held_out_and_nothing_is_lost(unit):
    texts = [unit * 10_000, unit * 500]
    source = Source.of_texts(texts)
    assert [start + end for start, end in zip(kept(source), source.held_out, strict=True)] == texts
    assert [len(end) // len(unit) for end in source.held_out] == pytest.approx([1000, 50], abs=1)


def test_of_one_sentence_texts_every_tenth_is_held_out_whole():
    texts = [f"text {number:03}" for number in range(100)]
    source = Source.of_texts(texts)
    assert len(source.held_out) == 10
    assert sorted(kept(source) + source.held_out) == texts


def test_a_sample_is_bounded_and_spread_over_the_text():
    source = Source.of_texts([f"{letter}\n" * 200_000 for letter in "abcde"])
    sample = "".join(source.sample(300_000))
    assert 250_000 < len(sample) < 350_000
    assert set(sample) == set(source.alphabet()) == set("abcde\n")


def test_the_fingerprint_is_of_the_text_however_it_was_saved(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffone\r\ncafe\u0301".encode())
    fingerprint = Source.of_files([tmp_path / "a"], "utf-8").fingerprint
    assert (
        Source.of_texts(["one\ncafé"]).fingerprint
        == fingerprint
        != Source.of_texts(["one\ncafe"]).fingerprint
    )


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="save it to a file"):
        Source.of_files([tmp_path / "pipe"], "utf-8")
