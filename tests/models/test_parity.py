"""GPT and BERT give transformers' numbers, on tiny random models."""

import pytest
import torch
import transformers

import fastlm
from tests.models.oracle import (
    TINY,
    VOCAB,
    assert_close,
    our_copy,
    padded_batch,
    paired_gradients,
    paired_outputs,
    their_copy,
    their_model,
    tiny,
)

UNTIED = {"tie_word_embeddings": False}
LABELS = {"id2label": {0: "NA", 1: "正", 2: "01"}}
CASES = [
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"activation_function": "gelu", "n_inner": 20, **UNTIED}),
    ("GPT2LMHeadModel", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ("GPT2ForSequenceClassification", {"pad_token_id": 0, **LABELS}),
    ("GPT2ForTokenClassification", LABELS),
    ("OpenAIGPTLMHeadModel", {}),
    ("OpenAIGPTLMHeadModel", {"afn": "silu"}),
    ("OpenAIGPTForSequenceClassification", {"pad_token_id": 0, **LABELS}),
    ("BertForPreTraining", {}),
    ("BertForMaskedLM", {"hidden_act": "relu", **UNTIED}),
    ("BertForSequenceClassification", {"num_labels": 1}),
    ("BertForSequenceClassification", {"problem_type": "multi_label_classification", **LABELS}),
    ("RobertaForMaskedLM", {"hidden_act": "gelu_new"}),
    ("RobertaForMaskedLM", UNTIED),
    ("XLMRobertaForMaskedLM", {}),
    ("DistilBertForMaskedLM", {}),
    ("DistilBertForMaskedLM", UNTIED),
    *[
        (f"{family}For{task}", LABELS if task != "QuestionAnswering" else {})
        for family in ("Bert", "Roberta", "DistilBert")
        for task in ("SequenceClassification", "TokenClassification", "QuestionAnswering")
    ],
]


def inputs_for(architecture, config):
    # transformers lets padding compete for an answer's ends, so only full rows can agree with it.
    ids, mask, labels = padded_batch((7, 7, 7) if "Question" in architecture else (7, 3, 5))
    ids[0, 3] = 1  # RoBERTa's padding id, unmasked
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if config.model_type == "bert":
        inputs["token_type_ids"] = torch.randint(2, ids.shape)
    if "Question" in architecture:
        del inputs["labels"]
        inputs |= {"start_positions": torch.tensor([1, 0, 99]), "end_positions": torch.tensor([2, 4, 6])}
    elif "Token" in architecture:
        inputs["labels"] = torch.where(labels < 0, labels, labels % 3)
    elif "Sequence" in architecture:
        real_valued = config.num_labels == 1 or config.problem_type
        inputs["labels"] = torch.rand(3, config.num_labels) if real_valued else torch.tensor([2, 0, 1])
    elif "LMHead" not in architecture:
        labels[:, ::2] = -100
    if "PreTraining" in architecture:
        inputs["next_sentence_label"] = torch.tensor([0, 1, 1])
    return inputs


@pytest.mark.parametrize(("architecture", "options"), CASES)
def test_outputs_losses_and_gradients_match_in_both_directions(architecture, options, tmp_path):
    theirs = their_model(architecture, **options)
    ours = our_copy(theirs, tmp_path / "theirs")
    inputs = inputs_for(architecture, theirs.config)
    expected, got = (model(**inputs, output_hidden_states=True) for model in (theirs, ours))
    assert_close(*paired_outputs(got, expected, inputs["attention_mask"].bool()))
    expected.loss.backward()
    ours(**inputs).loss.backward()
    assert_close(*paired_gradients(ours, theirs))

    ours.save_pretrained(tmp_path / "ours")
    back = their_copy(architecture, tmp_path / "ours")
    assert back.config.architectures == [architecture]
    assert back.config.id2label == theirs.config.id2label
    assert_close(back(**inputs).loss, expected.loss)
    assert type(ours).from_pretrained(tmp_path / "ours").config == ours.config


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [fastlm.GPT, fastlm.BERT])
def test_a_model_made_here_loads_in_transformers(kind, bias, tmp_path):
    ours = tiny(kind, bias=bias).eval()
    ours.save_pretrained(tmp_path)
    ids, _, _ = padded_batch((6, 6))
    assert_close(transformers.AutoModelForPreTraining.from_pretrained(tmp_path)(ids)[0], ours(ids).logits)
    torch.testing.assert_close(kind.from_pretrained(tmp_path).state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_left_padding_matches_with_positions_from_the_mask(tmp_path):
    theirs = their_model("GPT2LMHeadModel")
    ids, mask, _ = (x.flip(1) for x in padded_batch())
    expected = theirs(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(our_copy(theirs, tmp_path)(ids, mask).logits, expected * mask[..., None])


@pytest.mark.parametrize("kind", [fastlm.GPT, fastlm.BERT])
def test_200_steps_follow_transformers_loss_curve(kind, tmp_path):
    ours = kind(**TINY)
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForPreTraining.from_pretrained(tmp_path).train()
    our_optimizer = fastlm.optim.AdamW(ours.parameters(), lr=2e-3, max_grad_norm=1.0)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=2e-3)
    curves = []
    for _ in range(200):
        _, mask, _ = padded_batch((8, 5, 6, 8))
        ids = (torch.randint(VOCAB - 11, (4, 1)) + torch.arange(3, 11)) * mask  # runs that can be learned
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        if kind is fastlm.BERT:
            inputs["next_sentence_label"] = (ids[:, 0] > 20).long()
        losses = torch.stack([ours(**inputs).loss, theirs(**inputs).loss])
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for optimizer in (our_optimizer, their_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        curves.append(losses.detach())
    got, expected = torch.stack(curves).T
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)
    assert got[-1] < got[0] / 2
