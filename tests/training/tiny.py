"""Pretraining runs that take a fraction of a second."""

from pydoc_data.topics import topics

from fastlm.training import train_on_texts

TEXTS = [topics["assignment"], topics["calls"]]
TRANSFORMER = {"width": 32, "layers": 2, "heads": 2}
ELMO = {"hidden_size": 32, "projection_size": 16, "filters": ((2, 8), (3, 16))}


def options(kind, dropout=0.1, **more):
    model = {**(ELMO if kind == "elmo" else TRANSFORMER), "dropout": dropout}
    sizes = {"batch_size": 7, "length": 16, "vocab_size": 400, "model": model}
    schedule = {"steps": 2, "learning_rate": 1e-2, "eval_every": 100, "log_every": 1}
    return {**sizes, **schedule, "precision": "float32", "progress": False, **more}


def pretrain(kind, out, texts=TEXTS, **more):
    return train_on_texts(kind, texts, out, **options(kind, **more))
