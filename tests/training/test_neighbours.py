import torch

import fastlm
from fastlm.training.objectives.neighbours import attend_to_neighbours


@torch.no_grad()
def test_each_head_starts_on_its_own_neighbour():
    model = fastlm.BERT(vocab_size=50, width=128, layers=1, heads=4, max_length=64).eval()
    attend_to_neighbours(model)
    x = model(torch.randint(1, 50, (1, 64)), output_hidden_states=True).hidden_states[0][0]
    q, k, _ = model.blocks[0].qkv(x).view(64, 3, 4, 32).unbind(1)
    offsets = torch.einsum("qhd,khd->qhk", q, k).argmax(2) - torch.arange(64)[:, None]
    assert offsets[2:-2].tolist() == [[1, -1, 2, -2]] * 60
