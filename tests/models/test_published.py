"""Published checkpoints give transformers' outputs, losses and gradients, and go back to it unchanged."""

import pytest
import torch
import transformers

from tests.models.oracle import our_class, paired_gradients, paired_outputs, published, their_copy

TEXTS = ["The cat sat on the mat in Paris, as cats do.", "Hello, 世界!"]
QUICK = {
    "distilbert/distilgpt2": "GPT2LMHeadModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "BertForSequenceClassification",
}
LARGE = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "openai-community/openai-gpt": "OpenAIGPTLMHeadModel",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "google-bert/bert-base-cased": "BertForPreTraining",
    "google-bert/bert-base-chinese": "BertForPreTraining",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "distilbert/distilbert-base-uncased": "DistilBertForMaskedLM",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
}


def inputs_for(architecture, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    ids, padding = inputs["input_ids"], inputs["attention_mask"] == 0
    if "Sequence" in architecture:
        inputs["labels"] = torch.tensor([1, 0])
    elif architecture != "BertModel":
        inputs["labels"] = (ids % 3 if "Token" in architecture else ids).masked_fill(padding, -100)
    if "MaskedLM" in architecture or "PreTraining" in architecture:
        ids[:, 2] = tokenizer.mask_token_id
    if "PreTraining" in architecture:
        inputs["next_sentence_label"] = torch.tensor([0, 1])
    return inputs


def loss_of(out, inputs):
    if "labels" in inputs:
        return out.loss
    return out.last_hidden_state[inputs["attention_mask"].bool()].sin().mean()


def next_token_loss(logits, labels, **_):
    """transformers' own rounds to float32, whose softmax leaves GPT-2's gradients off by up to 0.16%."""
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def assert_agree(got, expected, tolerance, floor=0.0):
    """Trained models hold a few huge values, so errors are measured against each tensor's largest."""
    for name, value in expected.items():
        error, allowed = (got[name] - value).abs().max().item(), tolerance * value.abs().max().item() + floor
        assert error <= allowed, name


@pytest.mark.parametrize(
    ("name", "architecture"),
    [*QUICK.items(), *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in LARGE.items())],
)
def test_a_checkpoint_matches_transformers_in_float64_and_is_saved_for_it(name, architecture, tmp_path):
    folder, their_class = published(name), getattr(transformers, architecture)
    theirs, report = their_class.from_pretrained(folder, dtype=torch.float64, output_loading_info=True)
    if "LMHead" in architecture:
        theirs.loss_function = next_token_loss
    ours, inputs = our_class(theirs).from_pretrained(name), inputs_for(architecture, folder)
    got, expected = (model(**inputs, output_hidden_states=True) for model in (ours, theirs))
    assert_agree(*paired_outputs(got, expected, inputs["attention_mask"].bool()), 2e-5)

    (loss_of(got, inputs) + loss_of(expected, inputs)).backward()
    our_gradients, their_gradients = paired_gradients(ours, theirs)
    # The keys' biases have no true gradient, only rounding: hence a floor, from the largest gradient of all.
    floor = 1e-6 * max(gradient.abs().max().item() for gradient in their_gradients.values())
    assert_agree(our_gradients, their_gradients, 1e-3, floor)

    ours.save_pretrained(tmp_path)
    back = their_copy(architecture, tmp_path, spare=report["unexpected_keys"], dtype=torch.float64)
    with torch.no_grad():
        again = back(**inputs_for(architecture, tmp_path), output_hidden_states=True)
    for key, value in expected.items():
        if key != "loss" and isinstance(value, torch.Tensor | tuple):
            torch.testing.assert_close(again[key], value, rtol=1e-10, atol=1e-10)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last few temporary folders
