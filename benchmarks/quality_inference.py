"""The quality figures of docs/inference.md: `python -m benchmarks.quality_inference [NAME...]`."""

import csv
import random
import string
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import fastlm
from fastlm.text.splitting import documents

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
GPT2, MINILM, BERT = (
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
)
APPLES = {  # the word; two sentences about the fruit, then two about the company
    BERT: (
        "apple",
        "She ate a ripe apple after lunch.",
        "He picked an apple from the tree.",
        "Yesterday Apple announced a new phone.",
        "Shares in Apple rose after its earnings report.",
    ),
    "google-bert/bert-base-chinese": (
        "苹果",
        "她午饭后吃了一个苹果。",
        "他从树上摘下一个苹果。",
        "昨天苹果发布了新款手机。",
        "财报公布后苹果股价上涨。",
    ),
}


def wikitext_perplexity(dtype: str) -> float:
    with (DATA / "text" / "wiki.test.raw").open(encoding="utf-8") as file:
        text = "\n\n".join(line if line.strip() else "" for line in file)
    return fastlm.load(GPT2, dtype=dtype).perplexity(text)


def stsb_spearman(dtype: str) -> float:
    with (DATA / "stsb" / "dev.csv").open(encoding="utf-8", newline="") as file:
        firsts, seconds, scores = zip(*csv.reader(file), strict=True)
    vectors = fastlm.load(MINILM, dtype=dtype).embed(firsts + seconds)
    similarities = F.cosine_similarity(*vectors.chunk(2)).numpy()
    return 100 * np.corrcoef(_ranks(similarities), _ranks(np.array(scores, float)))[0, 1]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


def apple_similarities(name: str) -> dict[str, float]:
    word, *sentences = APPLES[name]
    vectors = []
    for sentence, found in zip(sentences, fastlm.load(name).embed_tokens(sentences), strict=True):
        start = sentence.lower().index(word)
        vectors.append(
            found.vectors[[start <= first < start + len(word) for first, _ in found.spans]].mean(0)
        )
    unit = F.normalize(torch.stack(vectors))
    cosines = unit @ unit.T
    pairs = {
        "fruit, fruit": cosines[0, 1],
        "company, company": cosines[2, 3],
        "fruit, company": cosines[:2, 2:],
    }
    return {pair: round(float(cosine.mean()), 2) for pair, cosine in pairs.items()}


def _slip(word: str, generator: random.Random) -> str:
    place, letter = generator.randrange(len(word) - 1), generator.choice(string.ascii_lowercase)
    left, a, b, right = word[:place], word[place], word[place + 1], word[place + 2 :]
    return left + generator.choice([b + a, b, letter + b, a + letter + b]) + right


def _plant(
    words: list[str], kind: str, known: Counter[str], generator: random.Random
) -> tuple[int, str] | None:
    """A place and a wrong word for it: a non-word or a real word one slip away, or any other word."""
    places = [place for place, word in enumerate(words) if word in known and len(word) > 2]
    for _ in range(1000 if places else 0):
        place = generator.choice(places)
        if kind == "unrelated word":
            wrong = generator.choices(list(known), known.values())[0]
        else:
            wrong = _slip(words[place], generator)
        if wrong != words[place] and (known[wrong] >= 5 if kind != "non-word" else wrong not in known):
            return place, wrong
    return None


def correction(count: int = 120) -> dict[str, str]:
    """Short WikiText-2 sentences as they stand, then with one error each. Only the original word is right."""
    text, generator = (DATA / "text" / "wiki.test.raw").read_text("utf-8"), random.Random(0)
    known = Counter(word for word in text.split() if word.isalpha() and word.islower())
    sentences = [line.split() for lines in documents(text) for line in lines if "@" not in line]
    sentences = [x for x in sentences if 8 <= len(x) <= 16 and x[0].istitle() and x[-1] == "."]
    kinds, lm = ("non-word", "real-word slip", "unrelated word"), fastlm.load(BERT)
    tally: Counter[str] = Counter()
    for number, words in enumerate(generator.sample(sentences, count)):
        kind = kinds[number % 3]
        tally.update(
            {"words": sum(map(str.isalpha, words)), "alarms": len(lm.correct(" ".join(words)).edits)}
        )
        if planted := _plant(words, kind, known, generator):
            place, wrong = planted
            edits = lm.correct(" ".join([*words[:place], wrong, *words[place + 1 :]])).edits
            start = sum(len(word) + 1 for word in words[:place])
            mended = sum((edit.start, edit.replacement) == (start, words[place]) for edit in edits)
            tally.update({kind: 1, f"{kind} mended": mended, "mended": mended, "edits": len(edits)})
    shares = {"precision": ("mended", "edits"), "false alarms on clean text": ("alarms", "words")}
    shares |= {f"recall, {kind}": (f"{kind} mended", kind) for kind in kinds}
    return {name: f"{tally[a]} of {tally[b]} ({tally[a] / tally[b]:.1%})" for name, (a, b) in shares.items()}


FIGURES = {
    "perplexity": lambda: f"{wikitext_perplexity('float32'):.2f}",
    "perplexity-int8": lambda: f"{wikitext_perplexity('int8'):.2f}",
    "stsb": lambda: f"{stsb_spearman('float32'):.2f}",
    "stsb-int8": lambda: f"{stsb_spearman('int8'):.2f}",
    "correct": correction,
    "apple": lambda: {name: apple_similarities(name) for name in APPLES},
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - FIGURES.keys():
        sys.exit(f"no figure is named {', '.join(unknown)}; choose from {', '.join(FIGURES)}")
    for figure in sys.argv[1:] or FIGURES:
        print(f"{figure}: {FIGURES[figure]()}", flush=True)
