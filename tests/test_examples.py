import csv
import random
import re
from pydoc_data.topics import topics

import pytest

from examples import elmo_tagger, label_a_spreadsheet, speed_up_lstm
from tests.inference import tiny

pytestmark = pytest.mark.usual_thresholds


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(topics["types"], encoding="utf-8")
    return tmp_path / "book.txt"


def test_one_line_changes_nothing_but_the_time(book, capsys):
    speed_up_lstm.main(book, steps=30, width=32)
    before, after = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert after == pytest.approx(before, abs=2e-3)
    assert after < 3.5


def test_a_spreadsheet_is_learned_and_another_labelled(tmp_path):
    tiny.save("BertForMaskedLM", tmp_path / "bert", initializer_range=0.05)
    words = ("the", "on", "is", "mat", "sat", "where")
    rows = [f"{a} {b} {pet};{pet.title()}" for a in words for b in words for pet in ("cat", "dog")]
    for name, lines in (
        ("pets.csv", ["Review;Label", *rows]),
        ("new.csv", ["Id;Review", "1;is the dog", "2;=the cat"]),
    ):
        (tmp_path / name).write_text("\r\n".join(lines), encoding="utf-8-sig")
    label_a_spreadsheet.main(
        tmp_path / "pets.csv", tmp_path / "new.csv", tmp_path, str(tmp_path / "bert"), 150
    )
    with (tmp_path / "labelled.csv").open(encoding="utf-8-sig") as file:
        found = [(row["Id"], row["Review"], row["predicted_label"]) for row in csv.DictReader(file)]
    assert found == [("1", "is the dog", "Dog"), ("2", "'=the cat", "Cat")]


def test_a_tagger_learns_from_elmos_vectors(book, tmp_path, capsys):
    draw, tags = random.Random(0), {"the": "DET", "a": "DET", "object": "NOUN", "value": "NOUN", "is": "VERB"}
    sentences = [draw.choices(list(tags), k=draw.randint(2, 7)) for _ in range(60)]
    lines = ("".join(f"{word} {tags[word]}\n" for word in sentence) for sentence in sentences)
    (tmp_path / "tagged.conll").write_text("\n".join(lines))
    elmo_tagger.main(book, tmp_path / "tagged.conll", tmp_path / "elmo", elmo_steps=5, tagger_steps=100)
    accuracy, baseline = map(float, re.findall(r"(\S+)%", capsys.readouterr().out))
    assert accuracy > 90 > baseline
