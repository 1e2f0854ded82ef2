"""Pretrained models from text to result, against the inference runtimes. Those are the `bench` extra."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

import fastlm
from benchmarks import eager, runtimes
from benchmarks.harness import OURS, Bench, shapes
from benchmarks.machine import DEVICE, Run, clock, synchronised
from benchmarks.quality_inference import BERT, DATA, GPT2, MINILM
from fastlm.inference import LanguageModel
from fastlm.inference.words import split_words
from fastlm.models.checkpoint import resolve
from fastlm.text.tables import read_table
from tests.inference import tiny

SENTENCE_TRANSFORMERS, ONNX_RUNTIME, OPENVINO = "sentence-transformers", "ONNX Runtime", "OpenVINO"
TRANSFORMERS, CTRANSLATE2, BANDWIDTH = "transformers", "CTranslate2", "memory bandwidth"
HUB = {"MiniLM": MINILM, "BERT-base": BERT, "GPT-2": GPT2}


class Peer(NamedTuple):
    make: Callable[[Any], Any]
    packages: tuple[str, ...]
    dtypes: tuple[str, ...]
    has_gpu: bool = False


PEERS = {
    SENTENCE_TRANSFORMERS: Peer(
        runtimes.sentence_transformers, ("sentence_transformers",), ("float32", "bfloat16"), True
    ),
    ONNX_RUNTIME: Peer(runtimes.onnx_runtime, ("onnxruntime", "onnx"), ("float32", "int8")),
    OPENVINO: Peer(runtimes.openvino, ("openvino", "nncf"), ("float32", "bfloat16", "int8")),
    TRANSFORMERS: Peer(runtimes.transformers_generator, (), ("float32",), True),
    CTRANSLATE2: Peer(runtimes.ctranslate2_generator, ("ctranslate2",), ("float32", "int8")),
}
# The runtimes' own int8 vectors are this far from float32's.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2, "int8": 0.4}


class Sentences(NamedTuple):
    model: str
    sentences: int
    dtype: str = "float32"


class Prompts(NamedTuple):
    model: str
    batch: int
    tokens: int
    dtype: str = "float32"


@contextmanager
def _peers(names: Sequence[str], job: Any) -> Iterator[dict[str, Any]]:
    """Those that offer the job's precision here. The case runs without any not installed, then says so."""
    able = [x for x in names if job.dtype in PEERS[x].dtypes and (PEERS[x].has_gpu or DEVICE.type == "cpu")]
    absent = [name for name in able if not all(map(find_spec, PEERS[name].packages))]
    if not able:
        pytest.skip(f"no peer runs {job.dtype} on {DEVICE}")
    if absent != able:
        yield {name: PEERS[name].make(job) for name in able if name not in absent}
    if absent:
        pytest.skip(f"not compared with {', '.join(absent)}: install the `bench` extra")


def _folders(request: pytest.FixtureRequest, model: str, architecture: str) -> tuple[Path, Path]:
    """The checkpoint, and a place for the peers' converted copies that lasts from run to run."""
    if model == "tiny":
        scratch = request.getfixturevalue("tmp_path")
        return tiny.save(architecture, scratch, initializer_range=0.1).folder, scratch
    folder = resolve(HUB[model])
    return folder, request.config.cache.mkdir(f"{model}-{folder.name}")


def _sentences(model: str, count: int) -> list[str]:
    if model == "tiny":
        return tiny.TEXTS[:count]
    if not DATA.is_dir():
        pytest.skip(f"the SST-2 sentences are not in {DATA}")
    table = read_table(DATA / "sst2" / "dev.tsv")
    return table.column(table.index("sentence"))[:count]


def _fastest(runs: Sequence[Run]) -> Run:
    return (
        runs[0]
        if len(runs) == 1
        else min(runs, key=lambda run: min(clock(synchronised(run)) for _ in range(2)))
    )


def _time_embedding(
    bench: Bench,
    request: pytest.FixtureRequest,
    work: str,
    shape: Sentences,
    texts: list[str],
    targets: Mapping[str, Any],
) -> None:
    # A quick run takes the batch size that suits its few sentences; otherwise each peer tries several.
    sizes = (8, 16, 32, 64) if len(texts) > 128 else (2, 4) if shape.model == "tiny" and texts[1:] else (16,)
    job = runtimes.Embedding(*_folders(request, shape.model, "BertModel"), shape.dtype, texts, sizes)
    with _peers(list(targets), job) as peers:
        lm = fastlm.load(job.folder, DEVICE, shape.dtype)
        contenders = {OURS: lambda: lm.embed(texts)} | {name: _fastest(runs) for name, runs in peers.items()}
        bench.time(
            f"{shape.model} {work}, {shape.dtype}", contenders, targets, tolerance=_TOLERANCES[shape.dtype]
        )


@shapes(
    tiny=[Sentences("tiny", 5, dtype) for dtype in _TOLERANCES],
    quick=[Sentences("MiniLM", 128)],
    full=[Sentences(*size, dtype) for size in (("MiniLM", 872), ("BERT-base", 192)) for dtype in _TOLERANCES],
)
def test_embedding(bench: Bench, shape: Sentences, request: pytest.FixtureRequest) -> None:
    bench.skip_if_slower_than(60, 1e12, torch.bfloat16 if shape.dtype == "bfloat16" else torch.float32)
    targets = {
        SENTENCE_TRANSFORMERS: 1.5 if shape.model == "BERT-base" else 2,
        ONNX_RUNTIME: 1.2,
        OPENVINO: 1.2,
    }
    _time_embedding(bench, request, "embedding", shape, _sentences(shape.model, shape.sentences), targets)


@shapes(tiny=[Sentences("tiny", 1)], quick=[Sentences("MiniLM", 1)])
def test_latency(bench: Bench, shape: Sentences, request: pytest.FixtureRequest) -> None:
    targets = {SENTENCE_TRANSFORMERS: 3, OPENVINO: 1}
    _time_embedding(bench, request, "on one sentence", shape, ["the cat sat on the mat."], targets)


@shapes(
    tiny=[Prompts("tiny", 1, 3), Prompts("tiny", 1, 3, "int8"), Prompts("tiny", 2, 3)],
    quick=[Prompts("GPT-2", 1, 16), Prompts("GPT-2", 1, 16, "int8")],
    full=[Prompts("GPT-2", 1, 128), Prompts("GPT-2", 1, 128, "int8"), Prompts("GPT-2", 16, 64)],
)
def test_decoding(bench: Bench, shape: Prompts, request: pytest.FixtureRequest) -> None:
    targets = {TRANSFORMERS: 2.5, CTRANSLATE2: 1.4} if shape.dtype == "float32" else {CTRANSLATE2: 2}
    prompts = ["The history of the United"]
    if shape.batch > 1:
        targets, prompts = (
            {TRANSFORMERS: 2},
            [" ".join(x.split()[:6]) for x in _sentences(shape.model, shape.batch)],
        )
    job = runtimes.Decoding(*_folders(request, shape.model, "GPT2LMHeadModel"), shape.dtype, prompts)
    with _peers(list(targets), job) as peers:
        lm = fastlm.load(job.folder, DEVICE, shape.dtype)
        generators = {OURS: functools.partial(lm.generate, prompts), **peers}
        runs = {name: functools.partial(generate, shape.tokens) for name, generate in generators.items()}
        # Two ways of rounding to int8 soon part, so only their first token is compared.
        first = {name: functools.partial(generate, 1) for name, generate in generators.items()}
        work = f"{shape.model} decoding, batch {shape.batch}, {shape.dtype}"
        seconds = bench.time(work, runs, targets, checked=first if shape.dtype == "int8" else None)
        if seconds and shape.batch == 1 and shape.dtype == "float32":
            bound = shape.tokens * _seconds_to_read(lm.model)
            bench.report(work, {OURS: seconds, BANDWIDTH: [bound] * len(seconds)}, {BANDWIDTH: 0.8})


def _seconds_to_read(model: fastlm.GPT) -> float:
    """The least time in which PyTorch reads as many bytes as a step's weights: all but the positions."""
    count = sum(x.numel() for x in model.parameters()) - model.positions.weight.numel()
    weights = torch.ones(count // model.config.width, model.config.width, device=DEVICE)
    reads = (weights.sum, weights.max, functools.partial(torch.mv, weights, weights[0]))
    return min(clock(synchronised(read)) for read in reads for _ in range(3))


@torch.inference_mode()
def _eager_elmo(model: fastlm.ELMo, texts: Sequence[str], size: int) -> Tensor:
    """Sentence vectors from length-sorted batches, laid out as in AllenNLP."""
    sentences = [["<S>", *words.strings(), "</S>"] for words in split_words(texts)]
    order, vectors = torch.tensor([len(words) for words in sentences]).argsort(descending=True), []
    for rows in order.split(size):
        characters = model.encode([sentences[row] for row in rows]).transpose(0, 1).to(DEVICE)
        lengths, time = (
            (characters[..., 0] != 0).sum(0),
            torch.arange(len(characters), device=DEVICE)[:, None],
        )
        words, reversal = eager.elmo_words(model, characters), (lengths - 1 - time).clamp(min=0)[..., None]
        both = [
            eager.elmo_stack(model, n, x) for n, x in enumerate([words, words.take_along_dim(reversal, 0)])
        ]
        # A mean over the words needs no second reversal.
        mixed = model.mix(torch.stack([torch.cat(layer, 2) for layer in zip(*both, strict=True)]))
        real = ((time > 0) & (time < lengths - 1))[..., None]
        vectors.append((mixed * real).sum(0) / real.sum(0))
    return torch.cat(vectors).cpu()[order.argsort()]


@shapes(tiny=[Sentences("tiny", 5)], quick=[Sentences("original", 24)], full=[Sentences("original", 256)])
def test_elmo_embedding(bench: Bench, shape: Sentences) -> None:
    small = {"hidden_size": 8, "projection_size": 4, "filters": ((1, 4), (2, 4))}
    model = (fastlm.ELMo(**small) if shape.model == "tiny" else fastlm.ELMo(shape.model)).to(DEVICE).eval()
    lm, texts = LanguageModel(model), _sentences(shape.model, shape.sentences)
    sizes = (32, 64) if len(texts) > 128 else (len(texts),)
    peer = _fastest([functools.partial(_eager_elmo, model, texts, size) for size in sizes])
    bench.time("ELMo Original embedding", {OURS: lambda: lm.embed(texts), "eager": peer}, {"eager": 3})
