"""transformers' models, tiny random ones and published ones, and comparisons with them."""

import os

import pytest
import torch
import transformers

import fastlm
from fastlm.models.checkpoint import resolve
from fastlm.models.convert import export_weights

VOCAB, LIMIT = 53, 12
_GPT = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": LIMIT, "bos_token_id": 2, "eos_token_id": 2}
_GPT |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_BERT |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_position_embeddings": LIMIT}
_ROBERTA = _BERT | {"max_position_embeddings": LIMIT + 2}
_DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": LIMIT}
_DISTILBERT |= {"dropout": 0, "attention_dropout": 0}
_SIZES = {
    "gpt2": _GPT,
    "openai-gpt": _GPT,
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
}
TINY = {"vocab_size": VOCAB, "max_length": LIMIT, "width": 16, "layers": 2, "heads": 2, "dropout": 0.0}


def shake(model):
    """Leave no bias at zero and no norm at one, so that a mixed-up weight shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tiny(kind, **options):
    return shake(kind(**TINY | options))


def their_model(architecture, **options):
    kind = getattr(transformers, architecture)
    config = kind.config_class(vocab_size=VOCAB, **_SIZES[kind.config_class.model_type] | options)
    return shake(kind(config)).eval()


def our_class(theirs):
    return fastlm.GPT if "gpt" in theirs.config.model_type else fastlm.BERT


def our_copy(theirs, folder):
    theirs.save_pretrained(folder)
    return our_class(theirs).from_pretrained(folder)


def their_copy(architecture, folder, spare=(), **options):
    """The folder as transformers loads it, which must find every weight it wants, and none but `spare`."""
    kind = getattr(transformers, architecture)
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    report["unexpected_keys"] = set(report["unexpected_keys"]) - set(spare)
    assert not any(report.values()), report
    return model


def published(name):
    """The folder of a Hub model. Outside CI, the test is skipped if the Hub cannot serve it."""
    try:
        return resolve(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def padded_batch(lengths=(7, 3, 5)):
    """Ids, a mask of right padding, and labels that are ignored on it."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, VOCAB, mask.shape) * mask
    return ids, mask, ids.masked_fill(mask == 0, -100)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def paired_gradients(ours, theirs):
    """Our gradients and theirs, both by their names."""
    got, expected = export_weights(gradients(ours), ours.config), gradients(theirs)
    if theirs.config.model_type == "xlm-roberta":  # it names its tied matrix after the other use
        got["lm_head.decoder.weight"] = got["roberta.embeddings.word_embeddings.weight"]
    prefix = theirs.base_model_prefix + "." if theirs.base_model is theirs else ""
    return {name: got[prefix + name] for name in expected}, expected


def paired_outputs(ours, theirs, real):
    """Our outputs and theirs, on the real tokens, both by their names."""
    renamed = {"prediction_logits": "logits", "seq_relationship_logits": "next_sentence_logits"}
    got, expected = {}, {}
    for name, value in theirs.items():
        if name == "hidden_states":
            got[name], expected[name] = torch.stack(ours[name])[:, real], torch.stack(value)[:, real]
        elif isinstance(value, torch.Tensor):
            rows = real if value.shape[:2] == real.shape else ...
            got[name], expected[name] = ours[renamed.get(name, name)][rows], value[rows]
    return got, expected
