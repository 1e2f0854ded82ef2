"""Tiny random models, and tasks that they can learn in a second."""

import json
import random

import torch

import fastlm
from fastlm.text import vocabulary
from fastlm.training.finetune import finetune

FILLERS = ["the", "film", "was", "so", "very", "and", "then", "it"]
GOOD, BAD, CITIES = ["great", "superb"], ["awful", "boring"], ["Oslo", "Lima"]
QUICK = {"learning_rate": 5e-3, "steps": 40, "precision": "float32", "progress": False, "log_every": 100}


def save_base(kind, folder):
    torch.manual_seed(0)
    if kind == "elmo":
        model = fastlm.ELMo(
            layers=1, hidden_size=65, projection_size=64, filters=((3, 96),), max_characters=12
        )
    else:
        text = [" ".join([*FILLERS, *GOOD, *BAD, *CITIES, "New", "where"])] * 2 + GOOD + BAD + CITIES
        train = vocabulary.train_byte_pairs if kind == "gpt" else vocabulary.train_word_pieces
        tokenizer = train(text, 400)
        sizes = {"width": 32, "layers": 1, "heads": 2, "max_length": 24, "dropout": 0.0, "init_std": 0.1}
        model = (fastlm.GPT if kind == "gpt" else fastlm.BERT)(vocab_size=tokenizer.get_vocab_size(), **sizes)
        model.companions = vocabulary.tokenizer_files(tokenizer)
    model.save_pretrained(folder)
    return folder


def _around(rng, *middle):
    return [*rng.choices(FILLERS, k=rng.randint(1, 3)), *middle, *rng.choices(FILLERS, k=rng.randint(0, 2))]


def _review(rng, good):
    return " ".join(_around(rng, rng.choice(GOOD if good else BAD)))


def _row(task, rng):
    a, b = rng.random() < 0.5, rng.random() < 0.5
    if task == "classification":
        return {"text": _review(rng, a), "label": "01" if a else "NA"}
    if task == "regression":
        return {"text": _review(rng, a), "price": 1000 + 500 * a + round(rng.random(), 2)}
    if task == "pairs":
        return {"premise": _review(rng, a), "hypothesis": _review(rng, b), "label": "yes" if b else "no"}
    if task == "similarity":
        return {"sentence1": _review(rng, a), "sentence2": _review(rng, b), "score": a + b + 0.5}
    if task == "choice":
        count = rng.randint(2, 3)
        right = rng.randrange(count)
        choices = [_review(rng, index == right) for index in range(count)]
        return {"question": "the film", "choices": choices, "answer": "ABC"[right]}
    words = _around(rng, *(["New"] if a else []), rng.choice(CITIES))
    if task == "tagging":
        tags = [
            "B-city" if x == "New" or (x in CITIES and not a) else "I-city" if x in CITIES else "O"
            for x in words
        ]
        return {"tokens": words, "tags": tags}
    answer = " ".join(word for word in words if word not in FILLERS)
    return {"question": "where", "context": " ".join(words), "answers": {"text": [answer]}}


def write_task(task, path, count=160):
    rng = random.Random(0)
    path.write_text("".join(json.dumps(_row(task, rng)) + "\n" for _ in range(count)))
    return path


def tune(base, task, folder, **options):
    file = write_task(task, folder / f"{task}.jsonl")
    return finetune(base, file, **{"out": folder / "out", **QUICK, **options})
