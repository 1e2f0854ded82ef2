import math

import pytest
import torch

import fastlm
from fastlm.inference import LanguageModel, perplexity
from fastlm.text.tokenizer_files import read_tokenizer
from tests.inference.tiny import LIMIT, LONG


@pytest.mark.parametrize(("window", "stride"), [(None, None), (None, 10), (7, 1), (9, 8), (2, None)])
@pytest.mark.parametrize("text", ["the cat", LONG[:90]])
def test_each_token_is_scored_once_in_the_first_window_that_reaches_it(saved, text, window, stride):
    theirs = saved("GPT2LMHeadModel")
    ids, size, losses = torch.tensor(theirs.tokenizer(text).input_ids), window or LIMIT, {}
    for start in range(0, len(ids), stride or size):
        part = ids[start : start + size]
        chances = theirs.model(part[None]).logits[0].log_softmax(1)
        losses = {start + n: -float(chances[n - 1, part[n]]) for n in range(1, len(part))} | losses
    expected = math.exp(sum(losses.values()) / len(losses))
    assert fastlm.load(theirs.folder).perplexity(text, window, stride) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["a"], "two tokens"), ([LONG, 25], "2 to 24"), ([LONG, 8, 9], "stride")]
)
def test_impossible_windows_are_refused(saved, arguments, message):
    with pytest.raises(ValueError, match=message):
        fastlm.load(saved("GPT2LMHeadModel").folder).perplexity(*arguments)


def test_elmo_scores_both_directions_and_carries_its_state(monkeypatch):
    vocabulary = ["[UNK]", "<S>", "</S>", "the", "cat", "[CLS]", "[SEP]"]
    model = fastlm.ELMo(hidden_size=8, projection_size=4, filters=((2, 4),), vocab_size=7).eval()
    lm = LanguageModel(model, read_tokenizer({"vocab.txt": "\n".join(vocabulary).encode()}, "bert"))
    words, ids = ["<S>", "the", "cat", "sat", "</S>", "<S>", "cat", "</S>"], [1, 3, 4, 0, 2, 1, 4, 2]
    characters, labels = model.encode([words, words[::-1]])[:, None], torch.tensor([[ids], [ids[::-1]]])
    loss, _ = model.language_model_loss(characters[:, :, :-1], labels[:, :, 1:])
    monkeypatch.setattr(perplexity, "_ELMO_STEPS", 3)
    assert lm.perplexity("the cat sat\ncat") == pytest.approx(loss.exp().item(), rel=1e-5)
