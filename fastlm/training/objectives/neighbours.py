"""First weights with which a new BERT attends to neighbouring tokens.

From random weights, a small BERT predicts little better than a unigram model for thousands of steps, until
its heads happen on the positions next to a mask.
"""

import math

import torch

from fastlm.models.bert import BERT

_LOUDNESS = 4  # of the waves, against the random embeddings that share their features
_GAIN = 0.7


@torch.no_grad()
def attend_to_neighbours(model: BERT) -> None:
    """Points the first block's heads at the offsets 1, -1, 2, -2 and so on.

    The positions' first features become waves. A head's key is those waves, and its query the same, turned.
    """
    config = model.config
    waves = config.width // config.heads // 2
    golden_ratio = (1 + math.sqrt(5)) / 2  # spreads the frequencies, and gives them no common period
    frequencies = math.pi * (torch.arange(1, waves + 1) * golden_ratio % 1)
    angles = torch.arange(len(model.positions.weight))[:, None] * frequencies
    used = slice(2 * waves)
    model.positions.weight[:, used] = _LOUDNESS * config.init_std * torch.cat([angles.cos(), angles.sin()], 1)
    queries, keys, _ = model.get_parameter("blocks.0.qkv.weight").view(3, config.heads, -1, config.width)
    for head in range(config.heads):
        turn = (head // 2 + 1) * (-1) ** head * frequencies
        cos, sin = turn.cos().diag(), turn.sin().diag()
        queries[head, used, used] = _GAIN * torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
        keys[head, used, used] = _GAIN * torch.eye(2 * waves)
