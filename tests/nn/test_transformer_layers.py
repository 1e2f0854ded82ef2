"""The transformer layers and `fuse`, against PyTorch's and transformers' own."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fastlm
from fastlm.nn import attention, fuse_transformers
from fastlm.nn.cache import KVCache
from tests.models.oracle import assert_close, gradients, padded_batch, shake, their_model

REAL = padded_batch((5, 2, 4))[1].bool()
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def spy_on(module):
    return mock.patch.object(module, "attention", wraps=module.attention)


def assert_same_training(ours, theirs, call):
    got, expected = call(ours), call(theirs)
    assert_close(got, expected)
    weights = torch.randn_like(expected)
    ((got + expected) * weights).sum().backward()
    assert_close(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_block_equals_pytorchs_encoder_layer(norm_first, causal):
    theirs = shake(nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=norm_first))
    ours = fastlm.nn.TransformerBlock(8, 2, 12, norm_first=norm_first, causal=causal)
    parts = (theirs.self_attn, theirs.norm1, theirs.linear1, theirs.linear2, theirs.norm2)
    ours.load_state_dict(dict(zip(ours.state_dict(), nn.ModuleList(parts).parameters(), strict=True)))
    x = torch.randn(3, 5, 8)
    expected = theirs(x, FUTURE if causal else None, ~REAL) * REAL[..., None]
    assert_close(ours(x.masked_fill(~REAL[..., None], torch.nan), REAL), expected)


@torch.no_grad()
def test_block_continues_from_a_cache():
    block, x, cache = fastlm.nn.TransformerBlock(8, 2, causal=True), torch.randn(3, 5, 8), KVCache(5)
    pieces = [block(x[:, part], REAL[:, part], cache) for part in (slice(2), slice(2, 5))]
    assert_close(torch.cat(pieces, 1), block(x, REAL))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [8, (5, 8)])
def test_layer_norm(shape, options):
    theirs, ours = shake(nn.LayerNorm(shape, **options)), fastlm.nn.LayerNorm(shape, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 5, 8, requires_grad=True)
    assert_same_training(ours, theirs, lambda layer: layer(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(x[..., :4])


@pytest.mark.parametrize(
    ("options", "arguments", "fused"),
    [
        ({}, {}, True),
        ({"batch_first": False, "bias": False}, {"key_padding_mask": ~REAL}, True),
        ({"kdim": 6, "vdim": 6}, {"key_padding_mask": REAL.float().log()}, True),
        ({}, {"attn_mask": FUTURE, "is_causal": True, "key_padding_mask": ~REAL}, True),
        ({}, {"attn_mask": FUTURE.T}, False),
        ({}, {"key_padding_mask": REAL.float()}, False),
        ({}, {"need_weights": True}, False),
        ({"add_bias_kv": True}, {}, False),
        ({"add_zero_attn": True}, {}, False),
    ],
)
def test_multihead_attention(options, arguments, fused):
    options, arguments = {"batch_first": True} | options, {"need_weights": False} | arguments
    theirs, ours = (
        shake(nn.MultiheadAttention(8, 2, **options)),
        fastlm.nn.MultiheadAttention(8, 2, **options),
    )
    ours.load_state_dict(theirs.state_dict())
    query = torch.randn(3, 5, 8) if options["batch_first"] else torch.randn(5, 3, 8)
    memory = torch.randn(3, 5, 6) if "kdim" in options else query
    with spy_on(attention) as spy:
        assert_same_training(ours, theirs, lambda layer: layer(query, memory, memory, **arguments)[0])
    assert spy.called == fused


def test_multihead_attention_unbatched_over_a_longer_memory():
    theirs, query, memory = shake(nn.MultiheadAttention(8, 2)), torch.randn(2, 8), torch.randn(5, 8)
    ours = fastlm.fuse(copy.deepcopy(theirs))
    for masks in ({"key_padding_mask": ~REAL[1]}, {"attn_mask": FUTURE[:2], "is_causal": True}):
        assert_close(
            *(layer(query, memory, memory, need_weights=False, **masks)[0] for layer in (ours, theirs))
        )


@pytest.mark.usual_thresholds
@pytest.mark.parametrize(
    ("name", "arguments"), [("Linear", (64, 64)), ("LayerNorm", (64,)), ("Dropout", (1.0,))]
)
def test_only_small_calls_go_to_pytorch_and_only_by_default(name, arguments):
    theirs = getattr(nn, name)(*arguments)
    ours = fastlm.fuse(copy.deepcopy(theirs))

    def is_fused(rows):
        x = torch.randn(rows, 64, requires_grad=True)
        assert_close(out := ours(x), theirs(x))
        return isinstance(out.grad_fn, torch.autograd.function.BackwardCFunction)

    assert not is_fused(2)
    assert is_fused(5000)
    with fastlm.backend("cpu"):
        assert is_fused(2)


def test_dropout_layer():
    layer, x = fastlm.nn.Dropout(0.25), torch.ones(200, 100, requires_grad=True)
    out = layer(x)
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert layer.eval()(x) is x
    ones = torch.ones(100)
    assert fastlm.nn.Dropout(inplace=True)(ones) is ones
    assert not ones.all()


def test_fuse_keeps_parameters_and_leaves_subclasses_alone():
    class Custom(nn.Linear):
        pass

    layers = [nn.LSTM(4, 4), nn.GRU(4, 4), nn.RNN(4, 4), nn.LSTMCell(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)]
    model, x = nn.ModuleList([*layers, Custom(4, 4)]), torch.randn(3, 4)
    parameters, expected = dict(model.named_parameters()), [layer(x) for layer in model]
    assert fastlm.fuse(model) is model
    assert all(type(layer) is getattr(fastlm.nn, type(layer).__name__) for layer in layers)
    assert type(model[-1]) is Custom
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    assert_close([layer(x) for layer in model], expected)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_fused_pytorch_transformer_reaches_the_kernels(training, norm_first):
    theirs = shake(nn.Transformer(8, 2, 2, 1, 12, 0.0, batch_first=True, norm_first=norm_first)).train(
        training
    )
    ours, x = fastlm.fuse(copy.deepcopy(theirs)), torch.randn(3, 5, 8)
    masks = {"tgt_mask": FUTURE, "src_key_padding_mask": ~REAL, "memory_key_padding_mask": ~REAL}
    with torch.set_grad_enabled(training), spy_on(attention) as spy:
        assert_close(ours(x, x, **masks), theirs(x, x, **masks))
        assert spy.call_count == 4
        assert_close(*(model.encoder(x, src_key_padding_mask=~REAL) for model in (ours, theirs)))


@pytest.mark.parametrize(
    "architecture", ["GPT2LMHeadModel", "BertForMaskedLM", "RobertaForMaskedLM", "DistilBertForMaskedLM"]
)
def test_fused_transformers_models(architecture):
    theirs, (ids, mask, _) = their_model(architecture).train(), padded_batch()
    ours = pickle.loads(pickle.dumps(fastlm.fuse(fastlm.fuse(copy.deepcopy(theirs)))))
    with spy_on(fuse_transformers) as spy:
        assert_same_training(ours, theirs, lambda model: model(ids, attention_mask=mask).logits.mean(2))
    assert spy.call_count == 2
    theirs.set_attn_implementation("eager")
    assert_close(
        *(model(ids, attention_mask=mask, output_attentions=True).attentions for model in (ours, theirs))
    )


def test_fused_gpt2_generates_and_keeps_packed_sequences_apart():
    theirs = their_model("GPT2LMHeadModel", pad_token_id=0)
    ours, (ids, mask, _) = fastlm.fuse(copy.deepcopy(theirs)), (x.flip(1) for x in padded_batch())
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 4, "cache_implementation": cache, "attention_mask": mask}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        assert_close(ours.generate(ids, **options).logits, theirs.generate(ids, **options).logits)
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}
    assert_close(ours(ids[:1], **packed).logits, theirs(ids[:1], **packed).logits)
