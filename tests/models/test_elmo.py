import json
import shutil

import h5py
import pytest
import torch
import torch.nn.functional as F

import fastlm
from fastlm.models.elmo_config import ELMoConfig

TINY = ELMoConfig(hidden_size=12, projection_size=6, character_size=4, filters=((1, 4), (3, 8)), vocab_size=9)
SENTENCES = [["a", "b"], ["the", "cat", "sat", "on", "the", "mat"], ["词"]]


@pytest.fixture
def elmo():
    return fastlm.ELMo(TINY).eval()


def run(model, sentences, state=None):
    return model(model.encode(sentences), state)


def assert_matches_tensorflow(ours, theirs):
    torch.testing.assert_close(ours, torch.from_numpy(theirs), atol=1e-5, rtol=0)


def test_published_weights_give_tensorflows_token_vectors(shared_data):
    folder = shared_data / "elmo"
    words = (folder / "vocab_test.txt").read_text("utf-8").splitlines()
    layer = run(fastlm.ELMo.from_pretrained(folder), [[word] for word in words]).layers[0, :, 0]
    with h5py.File(folder / "elmo_token_embeddings.hdf5") as file:
        for half in layer.chunk(2, dim=1):
            assert_matches_tensorflow(half, file["embedding"][()])


@torch.no_grad()
def test_published_weights_give_tensorflows_top_layer_with_carried_state(shared_data):
    folder = shared_data / "elmo"
    model, state = fastlm.ELMo.from_pretrained(folder), None
    for index, batch in enumerate(zip(*json.loads((folder / "sentences.json").read_bytes()), strict=True)):
        out = run(model, [sentence.split() for sentence in batch], state)
        state = out.state
        for row, (top, mask) in enumerate(zip(out.layers[-1], out.mask, strict=True)):
            with h5py.File(folder / f"lm_embeddings_{row}.hdf5") as file:
                assert_matches_tensorflow(torch.stack(top[mask].chunk(2, dim=1)), file[str(index)][()])


@pytest.mark.parametrize(
    ("size", "published"), [("small", 13_593_296), ("medium", 28_027_728), ("original", 93_600_848)]
)
def test_named_sizes_have_the_published_parameters(size, published):
    with torch.device("meta"):
        model = fastlm.ELMo(size)
    ours = sum(
        x.numel() for name, x in model.named_parameters() if "bias_hh" not in name and "mix" not in name
    )
    assert ours - model.config.character_size == published  # the padding row is not in the files


def test_a_changed_word_reaches_only_what_follows_it_in_each_direction(elmo):
    changed = [["the", "cat", "slept", "on", "the", "mat"]]
    difference = (run(elmo, SENTENCES[1:2]).layers - run(elmo, changed).layers)[:, 0].abs() > 1e-6
    forward, backward = (half.any(2).int().tolist() for half in difference.chunk(2, dim=2))
    assert forward == [[0, 0, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]]
    assert backward == [[0, 0, 1, 0, 0, 0], [1, 1, 1, 0, 0, 0], [1, 1, 1, 0, 0, 0]]


def streams(model, words):
    return model.encode([words, words[::-1]])[:, None]


@pytest.mark.parametrize("direction", [0, 1])
def test_neither_direction_sees_the_word_it_predicts(elmo, direction):
    labels = torch.full((2, 1, 5), -100)
    labels[direction, 0, 1] = 3  # the middle word, from either side

    def loss(*words):
        return elmo.language_model_loss(streams(elmo, words), labels)[0].item()

    unseen, seen = ("a", "b", "X", "Y", "Z"), ("a", "X", "c", "d", "e")
    if direction:
        unseen, seen = ("X", "Y", "Z", "d", "e"), ("a", "b", "c", "X", "e")
    assert loss(*unseen) == pytest.approx(loss(*"abcde"), abs=1e-6)
    assert loss(*seen) != pytest.approx(loss(*"abcde"), abs=1e-5)


def test_truncated_windows_give_the_loss_of_the_vectors_that_users_get(elmo):
    words, labels = SENTENCES[1], torch.randint(9, (2, 1, 8))
    labels[..., [0, -1]] = -100
    forward, backward = run(elmo, [words]).layers[-1, 0].chunk(2, dim=1)
    logits = elmo.softmax(torch.cat([forward, backward.flip(0)]))
    windows = zip(streams(elmo, ["<S>", *words, "</S>"]).chunk(2, 2), labels.chunk(2, 2), strict=True)
    steps = fastlm.nn.truncated_bptt(lambda window, state: elmo.language_model_loss(*window, state), windows)
    expected = F.cross_entropy(logits, labels[..., 1:-1].flatten())
    torch.testing.assert_close(sum(loss for loss, _ in steps) / 2, expected)


@pytest.mark.parametrize("warmed", [False, True])
def test_a_sentence_has_the_same_vectors_in_any_batch(elmo, warmed):
    if warmed:
        elmo.warm_up(SENTENCES)
    sentences = [*SENTENCES, [], [""], ["词" * 17], SENTENCES[0]]
    together = run(elmo, sentences)
    assert together.mask.sum(1).tolist() == [len(sentence) for sentence in sentences]
    assert not together.layers[:, ~together.mask].any()
    for row, sentence in enumerate(sentences):
        alone = run(elmo, [sentence])
        torch.testing.assert_close(alone.layers[:, 0], together.layers[:, row, : len(sentence)])
        torch.testing.assert_close(alone.state, tuple(part[:, row, None] for part in together.state))


def test_no_sentences_give_no_vectors(elmo):
    assert run(elmo, []).layers.shape == (3, 0, 0, 12)


def test_the_mix_is_a_scaled_softmax_of_the_layers_and_trains_alone(elmo):
    elmo.requires_grad_(False).mix.requires_grad_(True)
    elmo.mix.load_state_dict({"weights": torch.tensor([1.0, 2, 5]).log(), "gamma": torch.tensor(4.0)})
    out = run(elmo, SENTENCES)
    torch.testing.assert_close(out.mixed, (out.layers[0] + 2 * out.layers[1] + 5 * out.layers[2]) / 2)
    out.mixed.sum().backward()
    torch.testing.assert_close(elmo.mix.gamma.grad, out.mixed.sum().detach() / 4)


def test_the_warmed_start_is_saved_with_the_model(elmo, tmp_path):
    state = run(elmo, SENTENCES[1:2], run(elmo, SENTENCES[:1]).state).state
    expected = run(elmo, SENTENCES[2:], state)
    elmo.warm_up(SENTENCES[:2])
    elmo.save_pretrained(tmp_path)
    torch.testing.assert_close(run(fastlm.ELMo.from_pretrained(tmp_path), SENTENCES[2:]), expected)
    assert not TINY.warm_start


def test_every_backend_gives_the_same_outputs_and_gradients(elmo, backend):
    def results():
        mixed = run(elmo.to(backend), SENTENCES[::2]).mixed
        return mixed, torch.autograd.grad(mixed.square().sum(), list(elmo.encoder.parameters()))

    with fastlm.backend("reference"):
        expected = results()
    torch.testing.assert_close(results(), expected)


def test_it_runs_under_autocast(elmo):
    with torch.autocast("cpu", torch.bfloat16):
        mixed = run(elmo, SENTENCES).mixed
        elmo.language_model_loss(streams(elmo, SENTENCES[0]), torch.ones(2, 1, 2).long())[0].backward()
    torch.testing.assert_close(mixed.float(), run(elmo, SENTENCES).mixed, atol=0.02, rtol=0)


@fastlm.backend("cpu")
def test_it_compiles_as_one_graph(elmo, monkeypatch):
    monkeypatch.setattr("torch._dynamo.config.allow_rnn", True)
    characters = elmo.encode(SENTENCES)
    torch.testing.assert_close(
        torch.compile(elmo, fullgraph=True, backend="eager")(characters), elmo(characters)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda elmo: elmo.encode(["not split"]), TypeError, "list of words"),
        (lambda elmo: elmo(SENTENCES), TypeError, "ELMo.encode"),
        (lambda elmo: elmo(torch.ones(2, 50).long()), ValueError, r"\(batch, tokens, 50\)"),
        (lambda elmo: elmo(elmo.encode(SENTENCES).flip(1)), ValueError, "padding must follow"),
        (lambda elmo: elmo(elmo.encode(SENTENCES) * 2), ValueError, "from 0 to 261"),
        (lambda elmo: run(elmo, SENTENCES, run(elmo, SENTENCES[:1]).state), ValueError, "state must be"),
        (lambda elmo: fastlm.ELMo("huge"), ValueError, "small, medium, original"),
        (
            lambda elmo: fastlm.ELMo(TINY, vocab_size=0).language_model_loss(None, None),
            ValueError,
            "no softmax",
        ),
    ],
)
def test_mistakes_are_named(elmo, call, error, message):
    with pytest.raises(error, match=message):
        call(elmo)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("lm_weights.hdf5", lambda data: data[:5000], "lm_weights.hdf5 is damaged"),
        ("options.json", lambda data: data.replace(b'"dim": 64', b'"dim": 32'), "W_0 has shape"),
        ("options.json", lambda data: data.replace(b"n_highway", b"x"), "lacks the ELMo option 'n_highway'"),
    ],
)
def test_damaged_published_files_are_named(shared_data, tmp_path, name, damage, message):
    for file in ("lm_weights.hdf5", "options.json"):
        shutil.copyfile(shared_data / "elmo" / file, tmp_path / file)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises((ValueError, OSError), match=message):
        fastlm.ELMo.from_pretrained(tmp_path)
