from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

import fastlm
from fastlm.training import RECIPES, Recipe, train, train_on_texts
from fastlm.training.folder import staged
from fastlm.training.memory_loop import learning_rate
from fastlm.training.objectives import BothDirections

TEXTS = [topics["assignment"], topics["calls"]]
MODELS = {"elmo": fastlm.ELMo, "gpt": fastlm.GPT, "bert": fastlm.BERT}
TRANSFORMER = {"width": 32, "layers": 1, "heads": 2}
SIZES = {"elmo": {"hidden_size": 32, "projection_size": 16, "filters": ((2, 8), (3, 16))}}


def tiny(kind, steps=2):
    return Recipe(steps, 8, 16, learning_rate=1e-2, vocab_size=400, model=SIZES.get(kind, TRANSFORMER))


@pytest.mark.parametrize("name", ["tinyshakespeare.txt", "zh_songci.txt"])
@pytest.mark.parametrize("kind", MODELS)
def test_held_out_loss_falls_on_real_text_and_the_model_loads(shared_data, tmp_path, kind, name):
    (tmp_path / name).write_text((shared_data / "text" / name).read_text("utf-8")[:40_000], "utf-8")
    report = train(kind, tmp_path / name, tmp_path / "model", recipe=tiny(kind, steps=30))
    assert report.loss_after < report.loss_before - 0.25
    tokenizer = Tokenizer.from_file(str(report.folder / "tokenizer.json"))
    assert MODELS[kind].from_pretrained(report.folder).config.vocab_size == tokenizer.get_vocab_size()


@pytest.mark.parametrize("kind", MODELS)
def test_the_seed_decides_the_weights(tmp_path, kind):
    reports = [
        train_on_texts(kind, TEXTS, tmp_path / str(run), recipe=tiny(kind), seed=seed, device="cpu")
        for run, seed in enumerate([1, 1, 2])
    ]
    first, again, other = ((report.folder / "model.safetensors").read_bytes() for report in reports)
    assert first == again != other


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_transformers_reads_the_saved_tokenizer_as_we_do(tmp_path, kind):
    transformers, text = pytest.importorskip("transformers"), "Assignment of a Target, 词."
    train_on_texts(kind, TEXTS, tmp_path, recipe=tiny(kind))
    ours = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == ours


def test_elmo_reads_the_spelling_of_words_that_it_predicts_as_unknown(monkeypatch):
    objective, windows = BothDirections(["b b"], replace(tiny("elmo"), batch_size=1, length=6)), []
    monkeypatch.setattr(
        objective.model, "language_model_loss", lambda *window: (windows.append(window), None)
    )
    next(objective.steps(objective.corpus(["b 词语 rare"]), seed=0))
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


def test_a_trained_elmo_starts_warm(tmp_path):
    train_on_texts("elmo", TEXTS, tmp_path, recipe=tiny("elmo"))
    assert fastlm.ELMo.from_pretrained(tmp_path).start_c.any()


def test_the_rate_rises_to_its_peak_and_falls_to_a_tenth():
    recipe = replace(RECIPES["gpt"], steps=100, learning_rate=1.0)
    rates = torch.tensor([learning_rate(step, recipe) for step in range(100)])
    assert rates[:5].tolist() == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])
    assert (rates[4:].diff() < 0).all()
    assert rates[-1] == pytest.approx(0.1)


@pytest.mark.parametrize("text", ["Four words of text", "\x01 \x02\n" * 5])
@pytest.mark.parametrize("kind", MODELS)
def test_too_little_text_is_refused(tmp_path, kind, text):
    with pytest.raises(ValueError, match="too little text"):
        train_on_texts(kind, [text], tmp_path, recipe=tiny(kind))


def test_a_folder_in_use_is_kept_unless_overwriting_is_asked_for(tmp_path):
    for name in ("config.json", "notes.txt"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        train_on_texts("gpt", TEXTS, tmp_path, recipe=tiny("gpt"))
    assert (tmp_path / "config.json").read_text() == "mine"
    train_on_texts("gpt", TEXTS, tmp_path, recipe=tiny("gpt"), overwrite=True)
    assert fastlm.GPT.from_pretrained(tmp_path).config.width == 32
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_two_runs_that_share_a_folder_both_keep_their_models(tmp_path):
    (tmp_path / "config.json").write_text("first")
    with pytest.raises(FileExistsError, match="this one is in"), staged(tmp_path, overwrite=False) as stage:
        (stage / "config.json").write_text("second")
    assert [(folder / "config.json").read_text() for folder in (tmp_path, stage)] == ["first", "second"]
