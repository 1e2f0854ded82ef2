import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import fastlm
from fastlm.inference import TruncationWarning, batches, embedding
from fastlm.inference.rows import windows
from tests.inference.tiny import LIMIT, LONG, TEXTS, run
from tests.models.oracle import assert_close


@pytest.mark.parametrize("architecture", ["BertModel", "RobertaModel", "GPT2Model"])
def test_a_plain_checkpoint_gives_token_means_in_input_order(saved, architecture, monkeypatch):
    monkeypatch.setattr(batches, "CPU_BATCH_TOKENS", 30)
    theirs = saved(architecture)
    lm = fastlm.load(theirs.folder)
    expected = torch.cat([run(theirs, text).last_hidden_state.mean(1) for text in TEXTS])
    assert_close(lm.embed(TEXTS), expected)
    assert_close(lm.embed(TEXTS[1]), expected[1])
    assert lm.embed([]).shape == (0, 16)
    assert lm.embed([""]).isfinite().all()


def _sentence_model(theirs, folder, modules, **files):
    shutil.copytree(theirs.folder, folder)
    listed = [{"path": f"{n}_{kind}", "type": f"models.{kind}"} for n, kind in enumerate(modules, 1)]
    files |= {f"{module['path']}/config": modules[kind] for module, kind in zip(listed, modules, strict=True)}
    for name, content in {"modules": listed, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: F.normalize(torch.arange(1.0, len(x) + 1), 1, 0) @ x),
        ({"pooling_mode": ["mean", "max"]}, lambda x: torch.cat([x.mean(0), x.amax(0)])),
    ],
)
def test_sentence_vectors_follow_the_checkpoints_pooling(saved, tmp_path, config, pool):
    theirs = saved("BertModel")
    lm = fastlm.load(_sentence_model(theirs, tmp_path / "m", {"Pooling": config}))
    assert_close(lm.embed(TEXTS), torch.stack([pool(run(theirs, x).last_hidden_state[0]) for x in TEXTS]))


def test_sentence_vectors_follow_its_limit_prompt_dense_layer_and_norm(saved, tmp_path):
    theirs, weight = saved("BertModel"), torch.randn(5, 16)
    modules = {
        "Pooling": {"pooling_mode": "mean"},
        "Dense": {"activation_function": "nn.Tanh"},
        "Normalize": {},
    }
    prompts = {"prompts": {"query": "dog "}, "default_prompt_name": "query"}
    files = {"sentence_bert_config": {"max_seq_length": 6}, "config_sentence_transformers": prompts}
    folder = _sentence_model(theirs, tmp_path / "m", modules, **files)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    with pytest.warns(TruncationWarning, match="2 texts were cut to the model's limit of 6"):
        vectors = fastlm.load(folder).embed(TEXTS)
    states = [run(theirs, "dog " + x, truncation=True, max_length=6).last_hidden_state.mean(1) for x in TEXTS]
    assert_close(vectors, F.normalize((torch.cat(states) @ weight.T).tanh()))


@pytest.mark.parametrize(
    ("modules", "message"), [({"LSTM": {}}, "LSTM is not"), ({"Pooling": {}}, "no known")]
)
def test_pooling_that_cannot_be_followed_is_refused(saved, tmp_path, modules, message):
    with pytest.raises(ValueError, match=message):
        fastlm.load(_sentence_model(saved("BertModel"), tmp_path / "m", modules)).embed(TEXTS)


@pytest.mark.parametrize(
    ("architecture", "groups"),
    [
        ("BertModel", [[1], [2, 3], [4], [5]]),
        ("GPT2Model", [[0], [1, 2], [4, 5, 6], [7, 8, 9]]),
        ("RobertaModel", [[1], [2, 3], [5, 6, 7], [8, 9, 10]]),
    ],
)
def test_word_vectors_are_means_of_pieces_at_any_layer(saved, architecture, groups):
    theirs, text = saved(architecture), "the cats 苹果"
    lm, layers = fastlm.load(theirs.folder), torch.cat(run(theirs, text).hidden_states)
    expected = torch.stack([layers[:, group].mean(1) for group in groups], 1)
    empty, found, _ = lm.embed_tokens(["", text, TEXTS[0]])
    assert (found.words, found.spans) == (["the", "cats", "苹", "果"], [(0, 3), (4, 8), (9, 10), (10, 11)])
    assert empty.vectors.shape == (0, 16)
    assert_close(found.vectors, expected[-1])
    assert_close(lm.embed_tokens(text, layer=-2).vectors, expected[1])
    assert_close(lm.embed_tokens(text, layer=[0.5, 0, 2]).vectors, 0.5 * expected[0] + 2 * expected[2])
    assert_close(lm.embed_tokens([["the", "cats", "苹果"]])[0].vectors[:2], expected[-1, :2])
    for layer in (3, [1, 1], [0, 0, 0]):
        with pytest.raises(ValueError, match="layer"):
            lm.embed_tokens(text, layer)


def test_long_text_gets_a_vector_for_every_word_from_windows(saved):
    theirs = saved("BertModel")
    found = fastlm.load(theirs.folder).embed_tokens(LONG)
    assert len(found.vectors) == len(found.words) == 72
    first, last = (
        run(theirs, " ".join(x)).last_hidden_state[0] for x in (found.words[:22], found.words[-22:])
    )
    assert_close(found.vectors[:20], first[1:21])
    assert_close(found.vectors[-1], last[LIMIT - 2])


@given(st.integers(1, 200), st.integers(1, 40), st.booleans())
def test_windows_fit_and_keep_each_token_once(length, room, causal):
    parts = [(range(length)[window.tokens], window.kept) for window in windows(length, room, causal)]
    assert [token for tokens, kept in parts for token in tokens[kept]] == list(range(length))
    assert {len(tokens) for tokens, _ in parts} == {min(length, room)}


def test_vectors_can_feed_a_model_in_training(saved):
    lm, layer = fastlm.load(saved("BertModel").folder), torch.nn.Linear(16, 1)
    (layer(lm.embed(TEXTS)).sum() + layer(lm.embed_tokens(LONG).vectors).sum()).backward()
    assert layer.weight.grad.any()


def test_a_published_elmo_embeds_each_sentence_as_if_alone(shared_data):
    lm, words = fastlm.load(shared_data / "elmo"), ["The", "cat", "sat", "."]
    with torch.no_grad():
        alone = lm.model(lm.model.encode([words]))
    texts = ["", "The cat sat.", LONG, "苹" * 17]
    assert_close(lm.embed_tokens(texts)[1].vectors, alone.mixed[0])
    assert_close(lm.embed_tokens([["", "苹" * 17], words], layer=1)[1].vectors, alone.layers[1, 0])
    assert_close(lm.embed(texts)[:2], torch.stack([torch.zeros(32), alone.mixed[0].mean(0)]))
    assert_close(lm.embed(texts[::-1]), lm.embed(texts).flip(0))


def test_elmo_reads_a_very_long_text_in_windows(shared_data, monkeypatch):
    lm = fastlm.load(shared_data / "elmo")
    whole = lm.embed_tokens(LONG, layer=0).vectors  # this layer does not depend on the context
    monkeypatch.setattr(embedding, "_ELMO_WINDOW", 16)
    assert_close(lm.embed_tokens(LONG, layer=0).vectors, whole)
    assert_close(lm.embed(LONG), lm.embed_tokens(LONG).vectors.mean(0))
