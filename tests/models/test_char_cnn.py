import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from fastlm.models.char_cnn import CharacterCNN, spell
from fastlm.models.elmo_config import ELMoConfig


def over_every_slot(encoder, spellings):
    """The encoder as the paper gives it: every word, every slot."""
    embedded = encoder.embedding[spellings].transpose(1, 2)
    pooled = [F.conv1d(embedded, taps.transpose(1, 2)).amax(2) for taps in encoder.filters]
    x = encoder.activation(torch.cat(pooled, 1) + encoder.bias)
    for highway in encoder.highways:
        transform, gate = F.linear(x, highway.weight, highway.bias).chunk(2, 1)
        x = gate.sigmoid() * transform.relu() + (1 - gate.sigmoid()) * x
    return encoder.projection(x)


@given(st.lists(st.text("abé词", max_size=12), min_size=1, max_size=8), st.sampled_from(["relu", "tanh"]))
@example(["a" * length for length in range(12)] * 2, "tanh")
def test_skipping_filler_and_repeats_changes_no_output_or_gradient(words, activation):
    filters = ((1, 9), (4, 17), (2, 5))
    config = ELMoConfig(
        projection_size=3, character_size=4, filters=filters, max_characters=12, activation=activation
    )
    encoder, spellings = CharacterCNN(config).double(), spell(words, 12)
    upstream = torch.randn(len(words), 3, dtype=torch.float64)
    results = [
        (output, *torch.autograd.grad(output, list(encoder.parameters()), upstream))
        for output in (encoder(spellings), over_every_slot(encoder, spellings))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("word", "ids"),
    [
        ("<S>", [259, 257, 260]),
        ("</S>", [259, 258, 260]),
        (".", [259, 47, 260]),
        ("\u0100t", [259, 197, 129, 117, 260]),
        ("", [259, 260]),
        ("\ud800.", [259, 47, 260]),
        ("词" * 17, [259, *[233, 176, 142] * 16, 260]),
        ("a" * 47 + "词", [259, *[98] * 47, 233, 260]),
    ],
)
def test_spelling_follows_the_published_ids(word, ids):
    assert spell([word], 50).tolist() == [ids + [261] * (50 - len(ids))]
