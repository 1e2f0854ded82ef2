"""The inference runtimes that are fastlm's peers, from text to result, each at its best settings.

Each maker returns the runs among which the fastest is taken. Converted models are kept in `store`.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.machine import DEVICE, Run
from fastlm.models.checkpoint import read_companions, replacing
from fastlm.text.tokenizer_files import read_tokenizer

# These packages report their use to their makers unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
os.environ.setdefault("CT2_USE_EXPERIMENTAL_PACKED_GEMM", "1")

_INPUTS = ["ids", "mask"]
Batch = dict[str, np.ndarray]


class Embedding(NamedTuple):
    """A BERT's vectors for `texts`: the mean over tokens, normalised if the checkpoint asks."""

    folder: Path
    store: Path
    dtype: str
    texts: Sequence[str]
    batch_sizes: Sequence[int]


class _Encoder(torch.nn.Module):
    """transformers' BERT, with attention in the form that each runtime's fusion recognises."""

    def __init__(self, folder: Path, sdpa: bool) -> None:
        super().__init__()
        self.bert, self.sdpa = transformers.AutoModel.from_pretrained(folder), sdpa
        self.eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tables, bias = self.bert.embeddings, (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        x = tables.word_embeddings(ids) + tables.token_type_embeddings.weight[0]
        x = tables.LayerNorm(x + tables.position_embeddings.weight[: ids.shape[1]])
        for layer in self.bert.encoder.layer:
            x = layer.attention.output(self._attend(layer.attention.self, x, bias), x)
            x = layer.output(layer.intermediate(x), x)
        return x

    def _attend(self, layer: Any, x: Tensor, bias: Tensor) -> Tensor:
        sizes = (*x.shape[:2], layer.num_attention_heads, layer.attention_head_size)
        q, k, v = (part(x).view(sizes).permute(0, 2, 1, 3) for part in (layer.query, layer.key, layer.value))
        if self.sdpa:
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
        else:
            out = (q @ k.transpose(-1, -2) / sizes[3] ** 0.5 + bias).softmax(-1) @ v
        return out.permute(0, 2, 1, 3).reshape(*sizes[:2], layer.all_head_size)


def _example() -> tuple[Tensor, Tensor]:
    return torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5, dtype=torch.int64).triu().flip(1)


def _sorted_batches(tokenizer: Any, texts: Sequence[str], size: int) -> tuple[np.ndarray, list[Batch]]:
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order, batches = np.argsort([-len(row) for row in rows]), []
    for start in range(0, len(rows), size):
        some = [rows[index] for index in order[start : start + size]]
        mask = np.arange(len(some[0])) < np.array([[len(row)] for row in some])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(some)
        batches.append({"ids": ids, "mask": mask.astype(np.int64)})
    return order, batches


def _embedders(job: Embedding, infer: Callable[[list[Batch]], Sequence[np.ndarray]]) -> list[Run]:
    files = read_companions(job.folder)
    tokenizer, normalises = read_tokenizer(files, "bert"), b"Normalize" in files.get("modules.json", b"")

    def run(size: int) -> np.ndarray:
        order, batches = _sorted_batches(tokenizer, job.texts, size)
        masks = [batch["mask"][:, None].astype(np.float32) for batch in batches]
        means = [(mask @ x)[:, 0] / mask.sum(2) for mask, x in zip(masks, infer(batches), strict=True)]
        vectors = np.concatenate(means)[order.argsort()]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalises else vectors

    return [functools.partial(run, size) for size in job.batch_sizes]


def sentence_transformers(job: Embedding) -> list[Run]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(job.folder), device=str(DEVICE)).to(getattr(torch, job.dtype))
    return [functools.partial(model.encode, list(job.texts), batch_size=size) for size in job.batch_sizes]


def onnx_runtime(job: Embedding) -> list[Run]:
    """Fused by its transformer optimiser; int8 is its dynamic quantisation."""
    import onnxruntime

    path = job.store / f"{job.dtype}.onnx"
    if not path.exists():
        with replacing(path) as scratch:
            _export_onnx(job, scratch)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return _embedders(job, lambda batches: [session.run(None, batch)[0] for batch in batches])


def _export_onnx(job: Embedding, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    model, axes = _Encoder(job.folder, sdpa=False), {name: {0: "batch", 1: "length"} for name in _INPUTS}
    torch.onnx.export(
        model, _example(), path, input_names=_INPUTS, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    config = model.bert.config
    fused = optimize_by_fusion(
        onnx.load_model(path, "protobuf"), "bert", config.num_attention_heads, config.hidden_size
    )
    assert fused.get_fused_operator_statistics()["Attention"], "ONNX Runtime did not fuse the attention"
    fused.topological_sort()
    fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    if job.dtype == "int8":
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        # Without VNNI its products of full-range bytes saturate.
        narrow = not torch.cpu._is_vnni_supported()
        quantize_dynamic(
            fused.model,
            path,
            ["MatMul", "Attention"],
            per_channel=True,
            reduce_range=narrow,
            extra_options=extra,
        )
    else:
        onnx.save_model(fused.model, path, "protobuf")


def openvino(job: Embedding) -> list[Run]:
    """One stream and, for many texts, several; int8 is NNCF's quantisation, calibrated on the same texts."""
    import openvino as ov

    path = job.store / f"{'int8' if job.dtype == 'int8' else 'float32'}.xml"
    if not path.exists():
        ov.save_model(_convert_to_openvino(job), path, compress_to_fp16=False)
    precision = "bf16" if job.dtype == "bfloat16" else "f32"
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    options |= {
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
    }  # the threads that the others use
    request = ov.compile_model(path, "CPU", options | {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    runs = _embedders(job, lambda batches: [request.infer(batch, share_inputs=True)[0] for batch in batches])
    if len(job.batch_sizes) == 1:
        return runs
    queue = ov.AsyncInferQueue(ov.compile_model(path, "CPU", options | {"PERFORMANCE_HINT": "THROUGHPUT"}))
    queue.set_callback(lambda done, out: out.append(done.get_output_tensor().data.copy()))

    def in_streams(batches: list[Batch]) -> list[np.ndarray]:
        outputs: list[list[np.ndarray]] = [[] for _ in batches]
        for batch, out in zip(batches, outputs, strict=True):
            queue.start_async(batch, out)
        queue.wait_all()
        return [out for (out,) in outputs]

    return runs + _embedders(job, in_streams)


def _convert_to_openvino(job: Embedding) -> Any:
    import openvino as ov

    inputs = [(name, [-1, -1], ov.Type.i64) for name in _INPUTS]
    model = ov.convert_model(_Encoder(job.folder, sdpa=True), example_input=_example(), input=inputs)
    if job.dtype != "int8":
        return model
    import nncf

    _, samples = _sorted_batches(read_tokenizer(read_companions(job.folder), "bert"), job.texts[:128], 1)
    return nncf.quantize(model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)


class Decoding(NamedTuple):
    folder: Path
    store: Path
    dtype: str
    prompts: list[str]


Generator = Callable[[int], list[str]]  # from a number of new tokens to the greedy continuations


def transformers_generator(job: Decoding) -> Generator:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder).to(DEVICE)

    @torch.inference_mode()
    def generate(steps: int) -> list[str]:
        inputs = tokenizer(job.prompts, padding=True, return_tensors="pt").to(DEVICE)
        ids = model.generate(
            **inputs, max_new_tokens=steps, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return generate


def ctranslate2_generator(job: Decoding) -> Generator:
    import ctranslate2

    path = job.store / "ctranslate2"
    if not (path / "config.json").exists():
        ctranslate2.converters.TransformersConverter(str(job.folder)).convert(str(path), force=True)
    tokenizer = read_tokenizer(read_companions(job.folder), "gpt2")
    model = ctranslate2.Generator(str(path), compute_type=job.dtype, intra_threads=torch.get_num_threads())

    def generate(steps: int) -> list[str]:
        tokens = [encoding.tokens for encoding in tokenizer.encode_batch(job.prompts)]
        results = model.generate_batch(tokens, max_length=steps, include_prompt_in_result=False)
        return tokenizer.decode_batch([result.sequences_ids[0] for result in results])

    return generate
