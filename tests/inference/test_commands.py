import csv
import json
from pathlib import Path

import numpy as np
import pytest

import fastlm
from fastlm.cli import main
from fastlm.inference import Answer, LanguageModel, files
from fastlm.text import files as text_files
from tests.inference.tiny import LONG, TEXTS


@pytest.fixture
def command(saved, tmp_path, monkeypatch, capsys):
    """Runs a command in a fresh folder; gives its status, both outputs and the model."""
    monkeypatch.chdir(tmp_path)

    def run(name, architecture, *arguments, **options):
        folder = saved(architecture, **options).folder
        capsys.readouterr()
        return main([name, str(folder), *arguments]), *capsys.readouterr(), fastlm.load(folder)

    return run


@pytest.mark.filterwarnings("ignore::fastlm.inference.TruncationWarning")
def test_embed_streams_a_row_a_line_and_counts_those_cut(command, monkeypatch):
    monkeypatch.setattr(files, "_TEXTS_AT_ONCE", 3)
    monkeypatch.setattr(text_files, "BLOCK", 7)
    lines = [LONG, "", *TEXTS, LONG]
    Path("in.txt").write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"))
    status, out, err, lm = command("embed", "BertModel", "in.txt", "--out", "v.npy")
    assert (status, out) == (0, "saved 8 vectors of width 16 in v.npy\n")
    assert err == "fastlm: 2 texts were cut to the model's limit of 24 tokens\n"
    np.testing.assert_allclose(np.load("v.npy"), lm.embed(lines), atol=1e-5)


def test_embed_lists_the_words_of_a_tables_column(command):
    Path("in.csv").write_text("id,text\n7,the cat\n8,苹果\n", "utf-8")
    *_, lm = command("embed", "GPT2Model", "in.csv", "--out", "v.npy", "--words", "--layer", "1,0,1")
    assert Path("v.words.jsonl").read_text("utf-8") == '["the", "cat"]\n["苹", "果"]\n'
    expected = np.concatenate([x.vectors for x in lm.embed_tokens(["the cat", "苹果"], [1, 0, 1])])
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)


def test_a_fault_late_in_the_file_leaves_the_old_output_alone(command, monkeypatch):
    monkeypatch.setattr(files, "_TEXTS_AT_ONCE", 1)
    monkeypatch.setattr(text_files, "BLOCK", 4)
    Path("in.txt").write_bytes(b"the cat\ndog\n\xff\n")
    Path("v.npy").write_text("old")
    status, _, err, _ = command("embed", "BertModel", "in.txt", "--out", "v.npy", "--overwrite")
    assert (status, "line 3" in err, Path("v.npy").read_text()) == (1, True, "old")
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "v.npy"]


def test_generate_streams_one_prompt_and_quotes_several(command):
    options = ["--max-new-tokens", "6", "--temperature", "1", "--seed", "4"]
    _, out, _, lm = command("generate", "GPT2LMHeadModel", "the cat", *options)
    assert out == lm.generate("the cat", 6, 1.0, seed=4) + "\n"
    Path("in.txt").write_text("the cat\na\n")
    _, out, _, _ = command("generate", "GPT2LMHeadModel", "--file", "in.txt", *options)
    assert [json.loads(line) for line in out.split("\n")[:-1]] == lm.generate(
        ["the cat", "a"], 6, 1.0, seed=4
    )


def test_fill_correct_and_perplexity_print_pythons_results(command):
    _, out, _, lm = command("fill", "BertForMaskedLM", "the [MASK]", "--top-k", "1")
    ((best,),) = lm.fill("the [MASK]", 1)
    assert out == f"1\t{best.text}\t{best.score:.4f}\n"
    Path("in.txt").write_text("42\ncta\n")
    _, out, err, _ = command("correct", "BertForMaskedLM", "--file", "in.txt", "--margin", "-99")
    assert (out, err) == ("42\ncat\n", "line 2: cta -> cat\n")
    _, out, _, lm = command("perplexity", "GPT2LMHeadModel", "in.txt", "--window", "4", "--stride", "2")
    assert float(out) == pytest.approx(lm.perplexity("42\ncta\n", 4, 2))


def test_predict_adds_columns_to_a_table_and_disarms_formulas(command):
    Path("in.csv").write_text("ID;Sentence1;Sentence2\n01;=the cat;dog\n02;mat;the cat\n")
    *_, lm = command("predict", "BertForSequenceClassification", "--file", "in.csv", "--out", "out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
    expected = lm.predict([("=the cat", "dog"), ("mat", "the cat")])
    assert header == ["ID", "Sentence1", "Sentence2", "predicted_label", "predicted_score"]
    assert rows[0][:4] == ["01", "'=the cat", "dog", expected[0].label]
    assert [float(row[4]) for row in rows] == pytest.approx([x.score for x in expected], abs=1e-5)


def test_predict_gives_a_row_an_entity_and_answers_questions(command):
    Path("in.jsonl").write_text('{"tokens": ["the", "cat"]}\n{"tokens": []}\n')
    _, out, err, _ = command("predict", "BertForTokenClassification", "--file", "in.jsonl", labels=("N", "V"))
    assert err == "fastlm: rows without text: 1, the first on line 2\n"
    assert [row["predicted_text"] for row in csv.DictReader(out.splitlines())] == ["the", "cat", ""]
    _, out, _, lm = command("predict", "BertForQuestionAnswering", "where?", "dog?", "--pair", TEXTS[0])
    expected = lm.predict([("where?", TEXTS[0]), ("dog?", TEXTS[0])])
    assert [line.split("\t")[1] for line in out.splitlines()] == [answer.text for answer in expected]


def test_a_tagger_refuses_a_pair(command):
    status, out, err, _ = command(
        "predict", "BertForTokenClassification", "a", "--pair", "b", labels=("N", "V")
    )
    assert (status, out, "no --pair" in err) == (1, "", True)


def test_an_answer_across_lines_stays_one_row(command, monkeypatch):
    monkeypatch.setattr(LanguageModel, "predict", lambda *_: [Answer("New\n\tYork", 0, 9, 0.5)])
    _, out, _, _ = command("predict", "BertForQuestionAnswering", "where?", "--pair", "New\n\tYork")
    assert out == "1\tNew York\t0\t9\t0.5000\n"


def test_warm_up_saves_a_published_elmo_with_its_start_state(shared_data, tmp_path):
    (tmp_path / "in.txt").write_text("the cat\n\nsat.\n")
    arguments = ["warm-up", str(shared_data / "elmo"), str(tmp_path / "in.txt"), "--out", str(tmp_path / "m")]
    assert (main(arguments), main(arguments)) == (0, 1)
    lm = fastlm.load(shared_data / "elmo")
    lm.model.warm_up([["the", "cat"], ["sat", "."]])
    np.testing.assert_allclose(fastlm.load(tmp_path / "m").embed(TEXTS), lm.embed(TEXTS), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed in.csv --out in.csv --overwrite", "is the input"),
        ("predict a --out in.csv", "pass --overwrite"),
        ("embed absent.txt --out v.npy", "absent.txt: No such file"),
        ("embed in.csv --out v.npy", "pass --text"),
        ("embed in.csv --out v.npy --text text --layer 1", "only for word vectors"),
        ("embed in.csv --out v.npy --words --layer last", "--layer takes"),
        ("predict", "either the text or --file"),
        ("predict in.csv", "write --file in.csv"),
        ("predict --file in.csv", "pass --text"),
        ("predict a b --pair c --pair d --pair e", "give --pair once"),
        ("generate a", "no trained head for generating"),
        ("fill a --dtype half", "dtype must be"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(command, arguments, message):
    Path("in.csv").write_text("text,comment\nthe cat,dog\n")
    name, *rest = arguments.split()
    status, out, err, _ = command(name, "BertForSequenceClassification", *rest)
    assert (status, out, err.count("\n"), list(Path().iterdir())) == (1, "", 1, [Path("in.csv")])
    assert message in err
