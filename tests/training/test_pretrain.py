import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastlm
from fastlm.text.corpus import Corpus
from fastlm.text.source import Source
from fastlm.text.vocabulary import tokenizer_files, train_word_pieces
from fastlm.training import SIZES, train, train_on_texts
from fastlm.training.monitor import Monitor
from fastlm.training.objectives import OBJECTIVES
from fastlm.training.recipes import choose
from fastlm.training.sampled_softmax import draw_candidates, sampled_cross_entropy
from tests.training.tiny import ELMO, TEXTS, TRANSFORMER, options, pretrain
from tests.training.toy import metrics, same_weights

KINDS = list(OBJECTIVES)


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    monkeypatch.setattr(Monitor, "draw", lambda _: None)


@pytest.mark.parametrize("name", ["tinyshakespeare.txt", "zh_songci.txt"])
@pytest.mark.parametrize("kind", KINDS)
def test_held_out_loss_falls_on_real_text_and_the_model_loads(shared_data, tmp_path, kind, name):
    (tmp_path / name).write_text((shared_data / "text" / name).read_text("utf-8")[:20_000], "utf-8")
    report = train(kind, tmp_path / name, tmp_path / "model", **options(kind, steps=40, batch_size=32))
    assert report.after["loss"] < report.before["loss"] - 0.25
    lm = fastlm.load(report.folder)
    assert lm.model.config.vocab_size == lm.tokenizer.get_vocab_size()
    assert json.loads((report.folder / "config.json").read_text())["fastlm_format"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_in_a_later_pass_over_the_text_is_exact(tmp_path, monkeypatch, kind):
    settings = {
        "texts": ["".join(f"Line {number}\n" for number in range(100))],
        "steps": 9,
        "accumulate": 2,
        "samples": 20,
        "device": "cpu",
    }
    pretrain(kind, tmp_path / "unbroken", **settings)
    pretrain(kind, tmp_path / "reseeded", seed=1, **settings)
    monkeypatch.setattr(Monitor, "advance", lambda _, step: step == 6 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pretrain(kind, tmp_path / "resumed", **settings)
    monkeypatch.setattr(OBJECTIVES[kind], "write", lambda *_: pytest.fail("it tokenised again"))
    pretrain(kind, tmp_path / "resumed", resume=True, **settings)
    assert same_weights(tmp_path / "unbroken", tmp_path / "resumed")
    assert not same_weights(tmp_path / "unbroken", tmp_path / "reseeded")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_the_command_resumes_exactly_after_a_signal_from_outside(tmp_path, stop, status):
    (tmp_path / "text").write_text(TEXTS[0])
    command = [sys.executable, "-m", "fastlm", "train", "gpt", tmp_path / "text", "--device", "cpu"]
    command += ["--steps", "80", "--length", "8", "--save-every", "5", "--out"]
    subprocess.run([*command, tmp_path / "a"], check=True)
    with subprocess.Popen([*command, tmp_path / "b"], stderr=subprocess.PIPE, text=True) as child:
        while child.poll() is None and not list(tmp_path.glob("b/*/step-*[0-9]")):
            time.sleep(0.01)
        child.send_signal(stop)
        assert "Traceback" not in child.communicate()[1]
    assert child.returncode == status
    subprocess.run([*command, tmp_path / "b", "--resume"], check=True)
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_follows_the_whole_batch(tmp_path, kind):
    for pieces in (1, 3):
        pretrain(kind, tmp_path / str(pieces), steps=3, dropout=0.0, samples=20, accumulate=pieces)
    for name in ("loss", "gradient_norm"):
        assert metrics(tmp_path / "3", name) == pytest.approx(metrics(tmp_path / "1", name), rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision_follows_float32(tmp_path, kind):
    for precision in ("float32", "bfloat16"):
        pretrain(kind, tmp_path / precision, precision=precision, samples=20)
    exact, mixed = (metrics(tmp_path / name, "loss") for name in ("float32", "bfloat16"))
    assert exact != mixed == pytest.approx(exact, rel=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_training_goes_on_from_a_saved_model(tmp_path, kind):
    first = pretrain(kind, tmp_path / "a", steps=10)
    settings = options(kind, model=None, learning_rate=1e-3)
    second = train_on_texts(kind, TEXTS, tmp_path / "b", start=tmp_path / "a", **settings)
    # The saved ELMo starts from a warmed state.
    assert second.before["loss"] == pytest.approx(first.after["loss"], abs=0.02 if kind == "elmo" else 1e-5)
    assert not same_weights(first.folder, second.folder)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_eager_steps(tmp_path):
    for graph in (False, True):
        pretrain("gpt", tmp_path / str(graph), steps=5, dropout=0.0, cuda_graph=graph)
    assert metrics(tmp_path / "True", "loss") == pytest.approx(metrics(tmp_path / "False", "loss"), rel=1e-4)


def test_a_cuda_graph_is_refused_on_the_cpu(tmp_path):
    with pytest.raises(ValueError, match="on one GPU"):
        pretrain("gpt", tmp_path, cuda_graph=True, device="cpu")


def test_large_batches_are_cut_to_fit_unless_told_otherwise():
    assert [SIZES["gpt"]["base"].micro_batches(processes) for processes in (1, 8, 64)] == [32, 4, 1]
    assert SIZES["gpt"]["char-large"].micro_batches(1) == 1
    assert choose("gpt", "base", False, {"accumulate": 2}).micro_batches(1) == 2


def test_a_published_elmo_gains_a_vocabulary(tmp_path):
    fastlm.ELMo(**ELMO).save_pretrained(tmp_path / "a")
    pretrain("elmo", tmp_path / "b", start=tmp_path / "a", model=None)
    model = fastlm.ELMo.from_pretrained(tmp_path / "b")
    assert model.config.vocab_size > 300
    assert model.start_c.any()


def test_a_bert_without_a_next_sentence_head_learns_masked_tokens_alone(tmp_path):
    model = fastlm.BERT(vocab_size=400, max_length=12, next_sentence_head=False, **TRANSFORMER)
    model.companions = tokenizer_files(train_word_pieces(TEXTS, 400))
    model.save_pretrained(tmp_path / "a")
    report = pretrain("bert", tmp_path / "b", start=tmp_path / "a", model=None, steps=5)
    assert report.after.keys() == {"loss", "unigram_loss"}
    assert report.after["loss"] < report.before["loss"]
    model.set_task("sequence", ["no", "yes"]).save_pretrained(tmp_path / "c")
    with pytest.raises(ValueError, match="needs a language model"):
        pretrain("bert", tmp_path / "d", start=tmp_path / "c", model=None)


def test_a_model_with_only_a_vocabulary_file_goes_on_training(tmp_path):
    ids = train_word_pieces(TEXTS, 400).get_vocab()
    model = fastlm.BERT(vocab_size=len(ids), width=16, layers=1, heads=2)
    model.companions = {"vocab.txt": "\n".join(sorted(ids, key=ids.get)).encode()}
    model.save_pretrained(tmp_path / "old")
    train_on_texts(
        "bert", TEXTS, tmp_path / "new", start=tmp_path / "old", steps=2, length=32, progress=False
    )
    assert fastlm.load(tmp_path / "new").tokenizer.get_vocab() == ids


def test_a_tokenizer_is_taken_from_another_model(tmp_path):
    pretrain("gpt", tmp_path / "a")
    pretrain("gpt", tmp_path / "b", [TEXTS[1]], tokenizer=str(tmp_path / "a"))
    assert len({(tmp_path / name / "tokenizer.json").read_bytes() for name in "ab"}) == 1
    with pytest.raises(ValueError, match="BERT needs a tokenizer that has"):
        pretrain("bert", tmp_path / "c", tokenizer=str(tmp_path / "a"))


def test_gpts_held_out_losses_are_those_of_the_saved_model_and_of_counting(tmp_path):
    report = pretrain("gpt", tmp_path, [TEXTS[0]], tokenizer="characters", device="cpu")
    lm, (held_out,) = fastlm.load(tmp_path, "cpu"), report.held_out
    kept, ids = (lm.tokenizer.encode(f"{x}<|endoftext|>").ids for x in (TEXTS[0][: -len(held_out)], held_out))
    counts, total = Counter(kept), len(kept) + lm.model.config.vocab_size
    assert report.after["unigram_loss"] == pytest.approx(
        np.mean([-math.log((counts[token] + 1) / total) for token in ids[1:]])
    )
    logits = torch.cat([lm.model(window[None]).logits[0] for window in torch.tensor(ids[:-1]).split(16)])
    assert report.after["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(ids[1:])).item())


@pytest.mark.parametrize(
    ("kind", "tokenizer"), [("gpt", "bpe"), ("bert", "wordpiece"), ("bert", "characters")]
)
def test_transformers_reads_the_saved_tokenizer_as_we_do(tmp_path, kind, tokenizer):
    transformers, text = pytest.importorskip("transformers"), "Assignment of a Target, 词."
    pretrain(kind, tmp_path, tokenizer=tokenizer)
    ours = fastlm.load(tmp_path).tokenizer.encode(text).ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours


def test_elmo_reads_the_spelling_of_words_that_it_predicts_as_unknown(tmp_path, monkeypatch):
    recipe, elmo = choose("elmo", None, False, options("elmo", batch_size=1, length=6)), OBJECTIVES["elmo"]
    objective, windows = elmo(recipe, elmo.tokenizer_files(Source.of_texts(["b b"]), recipe, None)), []
    objective.write([["b 词语 rare"]] * 2, tmp_path / "corpus")
    monkeypatch.setattr(objective.model, "language_model_loss", lambda *x: (windows.append(x), torch.ones(2)))
    objective.job(*[Corpus.open(tmp_path / "corpus")] * 2).batch(0, 0, 1).loss()
    (characters, labels, _), words = windows[0], ["<S>", "b", "词", "语", "rare", "</S>"]
    spelled = dict(zip(map(tuple, objective.model.encode([words])[0].tolist()), words, strict=True))
    forward, backward = (
        {
            spelled[tuple(word)]: objective.tokenizer.id_to_token(label)
            for word, label in zip(*stream, strict=True)
        }
        for stream in zip(characters[:, 0].tolist(), labels[:, 0].tolist(), strict=True)
    )
    assert [forward[word] for word in words] == ["b", "[UNK]", "[UNK]", "[UNK]", "</S>", "<S>"]
    assert [backward[word] for word in words] == ["</S>", "<S>", "b", "[UNK]", "[UNK]", "[UNK]"]


def test_the_sampled_softmax_estimates_the_full_one_without_bias():
    hidden, weight, bias = torch.randn(1, 8), torch.randn(500, 8) / 4, -torch.arange(1.0, 501).log()
    target, random = torch.tensor([77]), np.random.default_rng(0)
    draws = [draw_candidates(target.numpy(), 500, 40, random) for _ in range(300)]
    losses = torch.stack([sampled_cross_entropy(words, hidden, weight, target, bias=bias) for words in draws])
    assert max(len(draw.words) for draw in draws) <= 41
    assert losses.exp().mean().item() == pytest.approx(
        F.cross_entropy(hidden @ weight.T + bias, target).exp().item(), rel=0.03
    )


@pytest.mark.parametrize(
    ("kind", "size", "millions"),
    [
        ("gpt", "original", 117),
        ("gpt", "base", 124),
        ("gpt", "xl", 1558),
        ("bert", "base", 110),
        ("elmo", "original", 94),
    ],
)
def test_the_papers_sizes_have_their_parameters(kind, size, millions):
    recipe = SIZES[kind][size]
    inputs = {} if kind == "elmo" else {"vocab_size": recipe.vocab_size, "max_length": recipe.length}
    with torch.device("meta"):
        model = OBJECTIVES[kind].model_class(**inputs, **recipe.model)
    assert round(sum(x.numel() for x in model.parameters()) / 1e6) == millions


@pytest.mark.parametrize("text", ["Four words of text", "\x01 \x02\n" * 5])
@pytest.mark.parametrize("kind", KINDS)
def test_too_little_text_is_refused_and_leaves_the_folder_free(tmp_path, kind, text):
    with pytest.raises(ValueError, match="too little text"):
        pretrain(kind, tmp_path, [text])
    assert not os.listdir(tmp_path)
