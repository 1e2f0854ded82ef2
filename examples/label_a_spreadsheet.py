"""Fine-tunes a BERT on a spreadsheet's CSV export, and labels the rows of another.

python examples/label_a_spreadsheet.py reviews.csv new.csv results
"""

from pathlib import Path

import typer

import fastlm
from fastlm.text.tables import read_table, write_csv
from fastlm.training.finetune import finetune


def main(
    labelled: Path,
    new: Path,
    out: Path,
    model: str = "google-bert/bert-base-uncased",
    steps: int | None = None,
) -> None:
    table = read_table(new)  # first, so that a fault in it shows before the training
    report = finetune(model, labelled, out / "model", steps=steps)
    print("held out:", report.after)

    classifier = fastlm.load(out / "model")
    results = classifier.predict(classifier.inputs_of(table))
    rows = ([*row, result.label, result.score] for row, result in zip(table.rows, results, strict=True))
    write_csv(out / "labelled.csv", [*table.columns, "predicted_label", "predicted_score"], rows)


if __name__ == "__main__":
    typer.run(main)
