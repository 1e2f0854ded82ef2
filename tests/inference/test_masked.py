import pytest
import torch

import fastlm
from fastlm.inference.correction import slips
from tests.inference.tiny import LONG, run


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "RobertaForMaskedLM"])
def test_each_mask_gets_transformers_ranking(saved, architecture):
    theirs, text = saved(architecture), "the[MASK] sat on[MASK]."
    own = text.replace("[MASK]", theirs.tokenizer.mask_token)
    masks = torch.tensor(theirs.tokenizer(own).input_ids) == theirs.tokenizer.mask_token_id
    scores, tokens = run(theirs, own).logits[0, masks].softmax(1).topk(3)
    found = fastlm.load(theirs.folder).fill(text, top_k=3)
    expected = [[theirs.tokenizer.decode([token]).strip() for token in ranking] for ranking in tokens]
    assert [[candidate.text for candidate in ranking] for ranking in found] == expected
    torch.testing.assert_close(torch.tensor([[x.score for x in ranking] for ranking in found]), scores)


@pytest.mark.parametrize(("text", "message"), [("the cat", r"no \[MASK\]"), (LONG + "[MASK]", "limit of 24")])
def test_a_text_that_cannot_be_filled_is_refused(saved, text, message):
    with pytest.raises(ValueError, match=message):
        fastlm.load(saved("BertForMaskedLM").folder).fill(text)


def _believing(saved, **logits):
    """A BERT that gives these logits everywhere, and 0 to other tokens."""
    lm = fastlm.load(saved("BertForMaskedLM").folder)
    with torch.no_grad():
        lm.model.lm_norm.weight.zero_()
        for word, logit in logits.items():
            lm.model.output_bias[lm.tokenizer.token_to_id(word)] = logit
    return lm


def test_slips_are_mended_in_place_and_nothing_else_changes(saved):
    lm = _believing(saved, cat=9, the=9)
    text = "Teh dog is on  dog cot,\r\n\r\n42 Cot 中 dog. " + "dog " * 30 + "cta"
    result = lm.correct(text)
    assert result.text == "The dog is on  dog cat,\r\n\r\n42 Cot 中 dog. " + "dog " * 30 + "cat"
    assert [text[edit.start : edit.end] for edit in result.edits] == ["Teh", "cot", "cta"]
    assert [edit.word for edit in lm.correct(text, margin=5).edits] == ["Teh", "cta"]
    assert lm.correct("").text == ""


@pytest.mark.parametrize(("logit", "expected"), [(9, "苹"), (15, "果")])
def test_an_unrelated_word_needs_far_more_evidence(saved, logit, expected):
    assert _believing(saved, 果=logit).correct("苹").text == expected


def test_slips_are_one_key_away():
    assert sorted(slips("ab", "x")) == ["a", "abx", "ax", "axb", "b", "ba", "xab", "xb"]
