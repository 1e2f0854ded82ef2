import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlm
from fastlm.ops.attention import packed_self_attention
from tests.accuracy import assert_accurate, each_dtype, randn, results_of


def sdpa(causal=False, key_mask=None):
    def peer(q, k, v):
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        visible = visible.tril(k.shape[2] - q.shape[2]) if causal else visible
        visible = visible if key_mask is None else visible & key_mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, visible)

    return peer


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_accuracy(target, dtype, causal):
    length = 70 if target.interpreted else 301
    inputs = randn(target, dtype, *[(1, 2, length, 40)] * 3)
    assert_accurate(lambda *x: fastlm.attention(*x, causal=causal), inputs, sdpa(causal))


@pytest.mark.parametrize("dim", [1, 26, 80, 192, 256])
def test_head_sizes(target, dim):
    inputs = randn(target, torch.float32, *[(1, 1 if target.interpreted and dim > 1 else 8, 19, dim)] * 3)
    assert_accurate(fastlm.attention, inputs, sdpa())


@pytest.mark.parametrize("causal", [False, True])
def test_one_head_is_shared_between_threads(target, causal):
    length = 40 if target.interpreted else 301
    inputs = randn(target, torch.float32, (1, 1, length, 20), (1, 1, length, 20), (1, 1, length, 9))
    real = (torch.arange(length, device=target.device) % 5 != 3)[None]
    seen = real.expand(length, -1).tril(0 if causal else length)
    assert_accurate(
        lambda *x: fastlm.attention(*x, causal=causal, key_mask=real),
        inputs,
        lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, attn_mask=seen.to(x[0].device)),
    )


def test_random_options(target):
    @settings(max_examples=6 if target.interpreted else 40)
    @given(
        lengths=st.tuples(
            *[st.sampled_from([0, 1, 2, 5, 17, 33, 64, 90 if target.interpreted else 270])] * 2
        ),
        dims=st.tuples(st.integers(2, 40), st.integers(1, 40)),
        causal=st.booleans(),
        real_share=st.sampled_from([None, 0.1, 0.7]),
        dropout=st.sampled_from([0.0, 0.3]),
        scale=st.sampled_from([None, -0.3]),
        dtype=st.sampled_from([torch.float32, torch.float16 if target.interpreted else torch.bfloat16]),
    )
    def check(lengths, dims, causal, real_share, dropout, scale, dtype):
        (queries, keys), (dim, value_dim) = lengths, dims
        inputs = randn(target, dtype, (2, queries, 2, dim), (2, keys, 2, dim), (2, keys, 2, value_dim))
        mask = real_share and torch.rand(2, keys, device=target.device) < real_share
        options = {"causal": causal, "key_mask": mask, "dropout": dropout, "scale": scale}
        assert_accurate(lambda *x: fastlm.attention(*(y.transpose(1, 2) for y in x), **options), inputs)

    check()


@pytest.mark.parametrize("causal", [False, True])
def test_packed_equals_each_sequence_alone(target, causal):
    lengths = [5, 0, 37, 1]
    offsets = torch.tensor([0, *lengths]).cumsum(0)

    def alone(*inputs):
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, dim=2) for x in inputs), strict=True)
        return torch.cat([sdpa(causal)(*piece) for piece in pieces], dim=2)[0].transpose(0, 1)

    inputs = randn(target, torch.float32, *[(43, 2, 12)] * 3)
    torch.testing.assert_close(
        results_of(lambda *x: fastlm.packed_attention(*x, offsets, causal=causal), inputs),
        results_of(alone, inputs),
    )
    assert_accurate(
        lambda qkv: packed_self_attention(qkv, offsets, causal=causal, dropout=0.2), [torch.stack(inputs, 1)]
    )


def test_query_that_sees_no_key(target):
    mask = torch.tensor([[False, False, True, True]], device=target.device)
    inputs = randn(target, torch.float32, *[(1, 2, 4, 8)] * 3)
    for result in results_of(lambda *x: fastlm.attention(*x, causal=True, key_mask=mask), inputs):
        assert result.isfinite().all()
        assert not result[:, :, :2].any()


def test_hidden_nan_has_no_effect(target):
    mask = torch.tensor([[True, False, True, True, False, True, False]], device=target.device)
    q, k, v = randn(target, torch.float32, *[(1, 2, 7, 8)] * 3)
    spoiled = [x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (k, v)]
    clean, dirty = (
        results_of(lambda *x: fastlm.attention(*x, key_mask=mask), [q, *kv]) for kv in ((k, v), spoiled)
    )
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)


def test_visible_nan_is_not_swallowed(target):
    q, k, v = randn(target, torch.float32, *[(1, 1, 6, 8)] * 3)
    k[0, 0, 2, 3] = torch.nan
    assert fastlm.attention(q, k, v).isnan().all()


def test_one_causal_query_sees_every_key(target):
    q, k, v = randn(target, torch.float32, (1, 1, 1, 8), (1, 1, 3, 8), (1, 1, 3, 8))
    torch.testing.assert_close(
        fastlm.attention(q, k, v, causal=True), F.scaled_dot_product_attention(q, k, v)
    )


def test_more_heads_than_a_grid_axis_holds(target):
    target.skip_if_slow()
    inputs = randn(target, torch.float32, *[(1100, 60, 2, 2)] * 3)
    assert_accurate(fastlm.attention, inputs)


def test_offsets_past_32_bits():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    storage = torch.empty((1 << 31) + 4096, dtype=torch.bfloat16, device=device)  # mostly never touched
    q = storage.as_strided((3, 1, 5, 16), (1 << 30, 80, 16, 1)).normal_()
    near = q.contiguous()
    torch.testing.assert_close(fastlm.attention(q, q, q), fastlm.attention(near, near, near), rtol=0, atol=0)


X = torch.zeros(2, 2, 4, 8)
P = torch.zeros(4, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fastlm.attention(X[0], X, X), ValueError, "q must have 4 axes"),
        (lambda: fastlm.attention(X, X[..., :4], X), ValueError, "k must have shape"),
        (lambda: fastlm.attention(X, X, X[:, :, :3]), ValueError, "v must have shape"),
        (lambda: fastlm.attention(X, X.half(), X), TypeError, "k must be torch.float32"),
        (lambda: fastlm.attention(X.long(), X, X), TypeError, "q must be a dense"),
        (lambda: fastlm.attention(X, X.to("meta"), X), ValueError, "k must be on cpu"),
        (
            lambda: fastlm.attention(X, X, X, key_mask=torch.ones(2, 4)),
            TypeError,
            "key_mask must be torch.bool",
        ),
        (lambda: fastlm.attention(X, X, X, dropout=1.5), ValueError, "between 0 and 1"),
        (lambda: fastlm.packed_attention(P, P, P, torch.tensor([0, 5])), ValueError, "offsets must rise"),
        (
            lambda: fastlm.packed_attention(P, P, P, torch.tensor([0, 3, 2, 4])),
            ValueError,
            "offsets must rise",
        ),
        (
            lambda: fastlm.packed_attention(P, P, P, torch.tensor([0, 4]), max_length=3),
            ValueError,
            "max_length",
        ),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
