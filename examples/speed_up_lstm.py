"""A character model on torch.nn.LSTM, trained as it stands and again after one line has changed.

python examples/speed_up_lstm.py book.txt
"""

import time
from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import fastlm


class CharacterModel(nn.Module):
    def __init__(self, characters: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.output = nn.Linear(width, characters)

    def forward(self, ids: Tensor) -> Tensor:
        return self.output(self.lstm(self.embedding(ids))[0])


def train(ids: Tensor, steps: int, width: int, fused: bool) -> str:
    torch.manual_seed(0)
    model = CharacterModel(int(ids.max()) + 1, width)
    if fused:
        fastlm.fuse(model)  # the one line
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    windows = ids.unfold(0, 65, 1)
    start = time.perf_counter()
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (16,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return f"loss {loss.item():.3f} after {time.perf_counter() - start:.1f} s"


def main(file: Path, steps: int = 200, width: int = 128) -> None:
    codes = torch.tensor([ord(character) for character in file.read_text(encoding="utf-8-sig")])
    ids = codes.unique(return_inverse=True)[1]
    print("torch.nn:", train(ids, steps, width, fused=False))
    print("fastlm:  ", train(ids, steps, width, fused=True))


if __name__ == "__main__":
    typer.run(main)
