"""Pretrains ELMo on a text file, and feeds its word vectors to a BiLSTM tagger.

python examples/elmo_tagger.py book.txt tagged.conll my-elmo
"""

from pathlib import Path

import torch
import typer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fastlm
from fastlm.text.tables import read_table
from fastlm.training import train


class Tagger(nn.Module):
    def __init__(self, width: int, tags: int) -> None:
        super().__init__()
        self.lstm = fastlm.nn.LSTM(width, 64, batch_first=True, bidirectional=True)
        self.output = nn.Linear(128, tags)

    def forward(self, sentences: list[Tensor]) -> Tensor:
        """The logits of all the sentences' words, end to end."""
        lengths = torch.tensor([len(words) for words in sentences])
        states, _ = self.lstm(pad_sequence(sentences, batch_first=True), lengths=lengths)
        return self.output(states[torch.arange(states.shape[1]) < lengths[:, None]])


def main(text: Path, tagged: Path, out: Path, elmo_steps: int = 400, tagger_steps: int = 500) -> None:
    table = read_table(tagged, format="conll")
    sentences, tags = table.column(0), table.column(-1)
    numbers = {tag: number for number, tag in enumerate(sorted({tag for row in tags for tag in row}))}
    labels = [torch.tensor([numbers[tag] for tag in row]) for row in tags]

    train("elmo", text, out, steps=elmo_steps)
    vectors = [sentence.vectors for sentence in fastlm.load(out).embed_tokens(sentences)]
    spread, mean = torch.std_mean(torch.cat(vectors), dim=0)
    vectors = [(words - mean) / spread for words in vectors]

    torch.manual_seed(0)
    tagger, kept = Tagger(vectors[0].shape[1], len(numbers)), len(sentences) * 9 // 10
    optimizer = fastlm.optim.AdamW(tagger.parameters(), lr=3e-3, max_grad_norm=1.0)
    for batch in torch.randint(kept, (tagger_steps, 32)).tolist():
        logits = tagger([vectors[i] for i in batch])
        nn.functional.cross_entropy(logits, torch.cat([labels[i] for i in batch])).backward()
        optimizer.step()
        optimizer.zero_grad()

    truth = torch.cat(labels[kept:])
    print(f"held-out accuracy {(tagger(vectors[kept:]).argmax(1) == truth).float().mean():.1%}")
    print(f"the commonest tag alone gives {truth.bincount().max() / len(truth):.1%}")


if __name__ == "__main__":
    typer.run(main)
