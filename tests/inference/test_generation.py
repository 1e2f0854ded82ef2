import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import fastlm
from fastlm.inference import batches, decoders, generation
from fastlm.inference.sampling import Sampling
from tests.inference.tiny import LONG

PROMPTS = ["the cat", "a", "dogs sat on", "", "mat?"]


@pytest.fixture(scope="module")
def theirs(saved):
    return saved("GPT2LMHeadModel")


@pytest.fixture
def lm(theirs):
    return fastlm.load(theirs.folder)


def _their_tokens(theirs, prompt, steps, **options):
    ids = torch.tensor([theirs.tokenizer(prompt).input_ids or [5]])
    options |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return theirs.model.generate(ids, max_new_tokens=steps, **options)[0, ids.shape[1] :].tolist()


def _tokens(lm, steps, decoder=decoders.Decoder, **sampling):
    ids, found = generation.prompt_ids(lm.model, lm.tokenizer, PROMPTS, steps), [[] for _ in PROMPTS]
    for index, tokens in generation.new_tokens(lm.model, ids, steps, Sampling(**sampling), decoder):
        found[index] += tokens
    return found


def test_greedy_text_of_unequal_prompts_equals_transformers_on_each_alone(lm, theirs):
    tokens = [_their_tokens(theirs, prompt, 10) for prompt in PROMPTS]
    expected = theirs.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert lm.generate(PROMPTS, 10) == expected
    assert lm.generate(PROMPTS[0], 10) == expected[0]
    assert lm.generate(PROMPTS, 0) == [""] * 5
    assert lm.generate([]) == []


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("decoder", [decoders.Decoder, decoders.GraphDecoder])
def test_each_row_stops_at_its_own_end_of_text(lm, monkeypatch, decoder, at_once):
    """Without a GPU, the step that a graph would replay is simply run again."""
    monkeypatch.setattr(generation, "CPU_STEPS_AT_ONCE", at_once)
    if lm.model.device.type == "cpu":
        monkeypatch.setattr(decoders, "capture", lambda work, device: work)
    lm.model.config.eos_id = None
    whole = _tokens(lm, 11, temperature=1.0, seed=3)
    lm.model.config.eos_id = ends = [whole[0][2], whole[3][6]]
    expected = [row[: next((n for n, token in enumerate(row) if token in ends), None)] for row in whole]
    assert len(set(map(len, expected))) > 2
    assert _tokens(lm, 11, decoder, temperature=1.0, seed=3) == expected


def test_a_seed_fixes_the_text_however_rows_are_batched(lm, monkeypatch):
    options = {"max_new_tokens": 8, "temperature": 1.5, "top_p": 0.9}
    state, texts = torch.get_rng_state(), lm.generate(PROMPTS, seed=1, **options)
    assert torch.get_rng_state().equal(state)
    assert lm.generate(PROMPTS, seed=2, **options) != texts
    monkeypatch.setattr(batches, "CPU_BATCH_TOKENS", 1)
    assert lm.generate(PROMPTS, seed=1, **options) == texts
    assert "".join(lm.stream(PROMPTS[0], seed=1, **options)) == texts[0]


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.7), (8, 0.8), (99, 1e-6)])
def test_tokens_are_drawn_with_transformers_probabilities(top_k, top_p):
    logits = expected = 2 * torch.randn(1, 30)
    for warper in (TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    draws = (torch.arange(2000)[:, None] + 0.5) / 2000
    counts = (
        Sampling(0.8, top_k, top_p).choose(logits.expand(2000, -1), draws).flatten().bincount(minlength=30)
    )
    torch.testing.assert_close(counts / 2000, expected.softmax(1)[0], rtol=0, atol=1 / 2000)
    assert not counts[expected[0].isneginf()].any()


def test_a_vanishing_temperature_is_greedy(lm):
    assert lm.generate(PROMPTS, 5, 1e-60) == lm.generate(PROMPTS, 5)


def test_streaming_never_splits_a_character(lm):
    ids = lm.tokenizer.encode("a苹果😀b果").ids[:-1]
    pieces = generation.whole_characters(lm.tokenizer, ((0, [token]) for token in ids))
    assert list(pieces) == ["a", "苹", "果", "😀", "b", "\ufffd"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (LONG, {}, "limit of 24"),
        ("a", {"max_new_tokens": 24}, "limit of 24"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a\udc80", {}, "undecodable"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_text(lm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        lm.stream(prompt, **options)


def test_many_short_prompts_do_not_share_one_table_of_logits(lm):
    rows = []
    lm.model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert lm.generate(["a"] * 5000, 1) == [lm.generate("a", 1)] * 5000
    assert max(rows) <= batches.batch_tokens(lm.model.device) // 8
