"""Cases with targets for an H100, in half precision. They run under `--full` on a GPU, or `--tiny`."""

import copy
import functools
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastlm
from benchmarks import eager, test_optim, test_recurrent, test_training, text
from benchmarks.harness import HALF, OURS, TINY, Bench, check_agreement, forward_and_backward, shapes
from benchmarks.machine import DEVICE, Run
from benchmarks.results import Result
from benchmarks.test_attention import SDPA
from benchmarks.test_attention import Shape as Heads
from benchmarks.test_recurrent import LOOP, Case, Projected, Shape
from benchmarks.test_training import COMPILED, EAGER, Words, _time_steps
from benchmarks.test_training import Shape as Model
from fastlm.inference.language_model import LanguageModel
from fastlm.kernels import recurrent_stepped
from fastlm.models.elmo_config import ELMoConfig
from fastlm.training import train_on_texts

CUDNN = "nn.LSTM on cuDNN"
ON_GPU = DEVICE.type == "cuda"
_GPT2_TOKENS_A_SECOND = 470_000


@pytest.fixture
def bench(bench: Bench, record_property: Any) -> Bench:
    """Also hands each result to the GPU report."""
    if not ON_GPU and bench.effort is not TINY:
        pytest.skip("needs a GPU")

    def publish(result: Result) -> None:
        record_property("result", asdict(result))
        bench.publish(result)

    return replace(bench, publish=publish, targets_for=DEVICE.type)


@pytest.fixture(params=["stepped", "persistent"])
def walk(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("FASTLM_PERSISTENT", str(int(request.param == "persistent")))
    if request.param == "persistent":
        monkeypatch.setattr(recurrent_stepped, "run", lambda *args: pytest.skip("the layer does not fit"))
    return request.param


def _spread(count: int, longest: int, shortest: int = 1) -> Tensor:
    """Evenly spread lengths, in a random order."""
    return torch.linspace(shortest, longest, count).round().long()[torch.randperm(count)]


# Attention


def _qkv_and_grad(*size: int) -> tuple[list[Tensor], Tensor]:
    *qkv, grad = (torch.randn(size, dtype=HALF, device=DEVICE) for _ in range(4))
    return [x.requires_grad_() for x in qkv], grad


@shapes(
    tiny=[Heads(1, 2, 9, 16, True)],
    full=[
        Heads(32, 12, 1024, 64, True),
        Heads(256, 12, 128, 64, False),
        Heads(16, 16, 2048, 64, False),
        Heads(4, 16, 4096, 128, True),
    ],
)
def test_dense_attention(bench: Bench, shape: Heads) -> None:
    qkv, grad = _qkv_and_grad(*shape[:4])

    def sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*qkv, is_causal=shape.causal)

    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if ON_GPU:
        backends |= {"cuDNN": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    peers = {f"{SDPA}, {name}": functools.partial(sdpa, backend) for name, backend in backends.items()}
    forwards = {OURS: lambda: fastlm.attention(*qkv, causal=shape.causal), **peers}
    flops = 12 * shape.batch * shape.heads * shape.length**2 * shape.dim / (2 if shape.causal else 1)
    contenders = {name: forward_and_backward(forward, qkv, grad) for name, forward in forwards.items()}
    bench.time("Attention, dense", contenders, dict.fromkeys(peers, 0.9), flops=flops, dtype=HALF)


padded = shapes(
    tiny=[Heads(2, 2, 9, 16, False)], full=[Heads(64, 12, 512, 64, False), Heads(16, 12, 2048, 64, False)]
)


@padded
def test_masked_attention(bench: Bench, shape: Heads) -> None:
    qkv, grad = _qkv_and_grad(*shape[:4])
    mask = (torch.arange(shape.length) < _spread(shape.batch, shape.length)[:, None]).to(DEVICE)
    forwards = {
        OURS: lambda: fastlm.attention(*qkv, key_mask=mask),
        SDPA: lambda: F.scaled_dot_product_attention(*qkv, mask[:, None, None]),
    }
    contenders = {name: forward_and_backward(forward, qkv, grad) for name, forward in forwards.items()}
    bench.time("Attention, half padding, masked", contenders, {SDPA: 2}, dtype=HALF)


def _flex(qkv: list[Tensor], lengths: Tensor, compiled: bool) -> Run:
    """All sequences as one, under a block mask that is made beforehand."""
    owners, tokens = torch.repeat_interleave(lengths).to(DEVICE), len(qkv[0])
    mask = create_block_mask(lambda b, h, i, j: owners[i] == owners[j], None, None, tokens, tokens, DEVICE)
    torch.compiler.reset()
    attend = torch.compile(flex_attention) if compiled else flex_attention
    return lambda: attend(*(x.transpose(0, 1)[None] for x in qkv), block_mask=mask)[0].transpose(0, 1)


@padded
@pytest.mark.parametrize("peer", ["varlen_attn", "FlexAttention"])
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_packed_attention(bench: Bench, shape: Heads, peer: str) -> None:
    lengths = _spread(shape.batch, shape.length)
    qkv, grad = _qkv_and_grad(int(lengths.sum()), shape.heads, shape.dim)
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to(DEVICE)
    narrow, longest = offsets.int(), shape.length
    if not ON_GPU:  # where neither peer has a backward pass
        qkv = [x.detach() for x in qkv]
    forwards: dict[str, Run] = {OURS: lambda: fastlm.packed_attention(*qkv, offsets, max_length=longest)}
    if peer == "FlexAttention":
        forwards[peer] = _flex(qkv, lengths, bench.compiles)
    elif ON_GPU:
        forwards[peer] = lambda: varlen_attn(*qkv, narrow, narrow, longest, longest)
    else:
        pytest.skip("varlen_attn needs a GPU")
    if ON_GPU:
        forwards = {name: forward_and_backward(forward, qkv, grad) for name, forward in forwards.items()}
    bench.time("Attention, half padding, packed", forwards, {peer: 1}, dtype=HALF)


# Recurrent layers, in float16, which cuDNN's best path needs

lstm_shapes = shapes(
    tiny=[Shape(16, 2, 2)], full=[Shape(256, 16, 100), Shape(768, 32, 100), Shape(1024, 128, 100)]
)
projected_shapes = shapes(
    tiny=[Projected(16, 8, 2, 2)], full=[Projected(512, 128, 16, 100), Projected(1024, 256, 128, 100)]
)


def _time_lstm(bench: Bench, title: str, ours: Run, peer: str, theirs: Run, target: float) -> None:
    bench.time(title, {OURS: ours, peer: theirs}, {peer: target}, dtype=torch.float16)


def _whole(case: Case, layer: nn.Module) -> Run:
    return case.training(layer, test_recurrent._whole)


def _against_cudnn(bench: Bench, title: str, case: Case, target: float) -> None:
    _time_lstm(bench, title, _whole(case, case.ours), CUDNN, _whole(case, case.theirs), target)


def _half_lstm(library: Any, width: int, hidden: int, **options: Any) -> Any:
    return library.LSTM(width, hidden, **options, device=DEVICE, dtype=torch.float16)


@lstm_shapes
def test_lstm_on_cudnns_best_path(bench: Bench, shape: Shape, walk: str) -> None:
    _against_cudnn(bench, f"LSTM, dense, {walk}", Case("LSTM", shape, torch.float16), 1)


@projected_shapes
def test_lstm_projected(bench: Bench, shape: Projected, walk: str) -> None:
    _against_cudnn(bench, f"LSTM, projected, {walk}", Case("LSTM", shape, torch.float16), 2)


@lstm_shapes
def test_lstm_two_directions(bench: Bench, shape: Shape, walk: str) -> None:
    case = Case("LSTM", shape, torch.float16)
    case.ours, case.theirs = (
        _half_lstm(library, shape.hidden, shape.hidden, bidirectional=True) for library in (fastlm.nn, nn)
    )
    case.theirs.load_state_dict(case.ours.state_dict())
    case.grad = case.grad.repeat(1, 1, 2)
    _against_cudnn(bench, f"LSTM, two directions, {walk}", case, 2)


@lstm_shapes
def test_lstm_lengths(bench: Bench, shape: Shape, walk: str) -> None:
    case = Case("LSTM", shape, torch.float16)
    lengths = _spread(shape.batch, shape.steps)

    def packed(layer: nn.Module, x: Tensor) -> Tensor:
        return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    ours = case.training(case.ours, lambda layer, x: layer(x, lengths=lengths)[0])
    _time_lstm(bench, f"LSTM, variable lengths, {walk}", ours, CUDNN, case.training(case.theirs, packed), 2)


@projected_shapes
def test_lstm_clipped(bench: Bench, shape: Projected, walk: str) -> None:
    case = Case("LSTM", shape, torch.float16)
    layer = _half_lstm(fastlm.nn, shape.width, shape.hidden, proj_size=shape.width, cell_clip=3, proj_clip=3)
    loop = case.training(layer, lambda layer, x: eager._clipped_lstm(layer, "_l0", x))
    _time_lstm(bench, f"LSTM, clipped, {walk}", _whole(case, layer), LOOP, loop, 10)


@lstm_shapes
def test_lstm_layer_norm(bench: Bench, shape: Shape, walk: str) -> None:
    case = Case("LSTM", shape, torch.float16)
    layer = _half_lstm(fastlm.nn, shape.hidden, shape.hidden, norm="layer")
    nn.init.constant_(layer.gain_hh_l0, 0.1)  # at 1 the layer is chaotic, and rounding parts the contenders
    loop = case.training(layer, eager.layer_norm_lstm)
    _time_lstm(bench, f"LSTM, layer norm, {walk}", _whole(case, layer), LOOP, loop, 10)


# Optimizers and whole steps. Those with compiled peers come last, since they take longest.


@shapes(tiny=[test_optim.GPT2(1, 8, 50)], full=[test_optim.GPT2()])
def test_clip_and_adamw(bench: Bench, shape: test_optim.GPT2) -> None:
    def publish(result: Result) -> None:
        if result.peer == "torch.optim, fused":
            bench.publish(replace(result, work="Clipping plus AdamW, GPU", target=1.25))

    test_optim.test_clip_and_adamw(replace(bench, publish=publish), shape)


@shapes(tiny=[Words(1, 2, 8, 4, 50)], full=[Words(128, 20, 4096, 512, 10000)])
def test_elmo(bench: Bench, shape: Words) -> None:
    config = ELMoConfig(shape.hidden, shape.projection, highways=2, vocab_size=shape.vocabulary)
    model = fastlm.ELMo(replace(config, filters=((2, 4),), layers=1) if bench.effort is TINY else config)
    words, labels = text.word_windows(shape.batch, shape.steps, shape.vocabulary)
    batch = [x.unflatten(0, (2, -1)) for x in (model.encode(words), labels)]
    on_device = [x.to(DEVICE) for x in batch]
    ours = (model, lambda model: model.language_model_loss(*batch)[0])
    loop = (copy.deepcopy(model), lambda weights: eager.elmo_loss(weights, *on_device))
    _time_steps(bench, "ELMo step", {OURS: ours, LOOP: loop}, {LOOP: 4}, 0.1, dtype=HALF)


TINY_MODEL, GPT2 = Model(2, 8, 1, 16, 50), Model(32, 1024, 12, 768, 50257)


class Loop(NamedTuple):
    size: str
    steps: int
    batch: int
    length: int


@shapes(tiny=[Loop("char-small", 1, 1, 5)], full=[Loop("char-large", 50, 64, 256)])
def test_training_loop_from_a_graph(bench: Bench, shape: Loop, tmp_path: Path) -> None:
    """The loop's own clock leaves out tokenising, evaluating and saving. The first round only compiles."""
    options = {"size": shape.size, "steps": shape.steps, "batch_size": shape.batch, "length": shape.length}
    options |= {"model": {"dropout": 0.0}, "progress": False, "overwrite": True}
    texts, peer = text._paragraphs()[: 20 * shape.batch], "the loop without a graph"
    with fastlm.backend("triton" if ON_GPU else "cpu"):  # evaluation is too long for the interpreter
        for _ in range(2):
            runs = {
                name: train_on_texts("gpt", texts, tmp_path, cuda_graph=graph, **options)
                for name, graph in [(OURS, ON_GPU), (peer, False)]
            }
    check_agreement({name: run.after["loss"] for name, run in runs.items()}, 1e-2)
    seconds = {name: [shape.batch * shape.length / run.tokens_per_second] for name, run in runs.items()}
    bench.report("Character GPT, the training loop from a CUDA graph", seconds, {peer: 1})


def _generators(shape: Model, folder: Path, dtype: torch.dtype, cuda_graph: bool) -> dict[str, Run]:
    """Each continues a prompt greedily to the shape's length. A token's text is its id."""
    torch.manual_seed(0)
    models = test_training._gpt(shape, folder, False, bos_id=None, eos_id=None)
    ours, theirs = (models[name][0].to(DEVICE, dtype).eval() for name in (OURS, EAGER))
    tokenizer = Tokenizer(WordLevel({str(x): x for x in range(shape.vocabulary)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    ids = torch.arange(1, 1 + shape.length // 4, device=DEVICE)[None]
    prompt, steps = tokenizer.decode(ids[0].tolist()), shape.length - ids.shape[1]

    def peer() -> str:
        out = theirs.generate(ids, max_new_tokens=steps, do_sample=False, use_cache=True)
        return tokenizer.decode(out[0, -steps:].tolist())

    lm = LanguageModel(ours, tokenizer)
    return {OURS: lambda: lm.generate(prompt, steps, cuda_graph=cuda_graph), EAGER: peer}


@shapes(tiny=[TINY_MODEL._replace(batch=1, length=4)], full=[GPT2._replace(batch=1, length=256)])
@pytest.mark.parametrize("launches", ["plain", "graph"])
def test_decoding(bench: Bench, shape: Model, tmp_path: Path, launches: str) -> None:
    """The texts are compared in float32: with random weights, 16-bit rounding changes the choice."""
    timed, checked = (_generators(shape, tmp_path, x, launches == "graph") for x in (HALF, torch.float32))
    bench.time(f"GPT-2 decoding, {launches} launches", timed, {EAGER: 5}, checked=checked)


@shapes(tiny=[TINY_MODEL], full=[GPT2])
def test_gpt2_without_dropout(bench: Bench, shape: Model, tmp_path: Path) -> None:
    def publish(result: Result) -> None:
        bench.publish(result)
        peer = f"{_GPT2_TOKENS_A_SECOND:,} tokens/s"
        bound = shape.batch * shape.length / _GPT2_TOKENS_A_SECOND
        bench.report(result.work, {OURS: [result.ours], peer: [bound]}, {peer: 1})

    models, flops = test_training._gpt(shape, tmp_path, False, dropout=0.0), test_training._gpt_flops(shape)
    _time_steps(replace(bench, publish=publish), "GPT-2 step, large batch", models, {}, 0.0, flops, HALF)


@shapes(tiny=[TINY_MODEL], full=[GPT2])
def test_gpt2(bench: Bench, shape: Model, tmp_path: Path) -> None:
    models, flops = test_training._gpt(shape, tmp_path, bench.compiles), test_training._gpt_flops(shape)
    _time_steps(bench, "GPT-2 step, large batch", models, {EAGER: 2, COMPILED: 1.1}, 0.1, flops, HALF)


@shapes(tiny=[TINY_MODEL], full=[Model(256, 128, 12, 768, 30522)])
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["no_dropout", "dropout"])
def test_bert(bench: Bench, shape: Model, tmp_path: Path, dropout: float) -> None:
    lengths, columns = (
        _spread(shape.batch, shape.length, shape.length * 30 // 128),
        torch.arange(shape.length),
    )
    mask = columns < lengths[:, None]
    ids, chosen = torch.randint(shape.vocabulary, mask.shape), mask & (columns % 7 == 0)  # about 15%
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~chosen, -100)}
    batch["next_sentence_label"] = torch.arange(shape.batch) % 2
    model = fastlm.BERT(**shape.options(), dropout=dropout)
    models = test_training._with_peers(model, batch, tmp_path, bench.compiles and dropout > 0)
    flops = test_training._flops(shape, lengths, int(chosen.sum()), False)
    targets = {EAGER: 3, COMPILED: 1.5} if dropout else {}
    _time_steps(bench, "BERT-base step, large batch", models, targets, dropout, flops, HALF)
