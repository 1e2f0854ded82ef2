"""A model with its tokenizer: one method a task."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from tokenizers import Tokenizer
from torch import Tensor

from fastlm.inference import embedding, generation, heads, masked
from fastlm.inference.arguments import check_text, columns, strings, strings_or_lists
from fastlm.inference.correction import Corrector
from fastlm.inference.decoders import Decoder, GraphDecoder
from fastlm.inference.files import table_inputs
from fastlm.inference.perplexity import elmo_perplexity, gpt_perplexity
from fastlm.inference.pooling import Pooling
from fastlm.inference.results import Candidate, Correction
from fastlm.inference.rows import Frame
from fastlm.inference.sampling import Sampling
from fastlm.inference.words import split_words
from fastlm.models.bert import BERT
from fastlm.models.elmo import ELMo
from fastlm.models.gpt import GPT
from fastlm.text.tables import Table
from fastlm.text.tokenizer_files import word_splitter

Kind = TypeVar("Kind", GPT, BERT)


class LanguageModel:
    """What `fastlm.load` returns. Results keep the input's order; one string gives one result, not a list.

    `model` is the `torch.nn.Module`, and `tokenizer` a `tokenizers.Tokenizer`. An ELMo needs none.
    """

    def __init__(self, model: ELMo | GPT | BERT, tokenizer: Tokenizer | None = None) -> None:
        self.model, self.tokenizer = model, tokenizer or word_splitter()

    @torch.no_grad()
    def embed(self, texts: str | Iterable[str]) -> Tensor:
        """A float32 vector for each text, (texts, width), on the host."""
        if isinstance(self.model, ELMo):
            vectors = embedding.elmo_sentence_vectors(self.model, split_words(strings(texts)))
        else:
            parts = (self.tokenizer, self._frame, self._pooling)
            vectors = embedding.sentence_vectors(self.model, *parts, strings(texts))
        return _like(texts, vectors)

    @torch.no_grad()
    def embed_tokens(self, texts: str | Iterable[str | Sequence[str]], layer: embedding.Layer = None) -> Any:
        """`WordVectors` for each text, which may be a string or a list of words.

        `layer` is a layer's number (0 for the embeddings) or a weight for each layer. The default is the
        last layer, or ELMo's own mix.
        """
        words = split_words(strings_or_lists(texts))
        if isinstance(self.model, ELMo):
            return _like(texts, embedding.elmo_word_vectors(self.model, words, layer))
        return _like(texts, embedding.word_vectors(self.model, self.tokenizer, self._frame, words, layer))

    def generate(
        self,
        prompts: str | Iterable[str],
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        cuda_graph: bool = False,
    ) -> Any:
        """Each prompt's continuation, without the prompt, up to the end-of-text token.

        `cuda_graph` replays the decoding step from a CUDA graph; it has no effect on other devices.
        """
        listed = strings(prompts)
        continuations: list[list[int]] = [[] for _ in listed]
        sampling = Sampling(temperature, top_k, top_p, seed)
        for index, tokens in self._new_tokens(listed, max_new_tokens, sampling, cuda_graph):
            continuations[index] += tokens
        return _like(prompts, self.tokenizer.decode_batch(continuations))

    def stream(
        self,
        prompt: str,
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        *,
        cuda_graph: bool = False,
        **sampling: Any,
    ) -> Iterator[str]:
        """`generate` for one prompt, a few whole characters at a time."""
        prompts = [check_text(prompt, "the prompt")]
        tokens = self._new_tokens(prompts, max_new_tokens, Sampling(temperature, **sampling), cuda_graph)
        return generation.whole_characters(self.tokenizer, tokens)

    @torch.inference_mode()
    def fill(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """The likeliest tokens for each [MASK] in the text, best first."""
        return masked.fill(self._predictor(BERT, "filling masks"), self.tokenizer, check_text(text), top_k)

    @torch.inference_mode()
    def correct(self, text: str, margin: float = 0.0) -> Correction:
        """Replaces unlikely words. A higher `margin`, in nats, makes fewer and surer edits."""
        model = self._predictor(BERT, "correcting words")
        return Corrector(model, self.tokenizer, check_text(text)).run(margin)

    @torch.inference_mode()
    def predict(self, texts: str | Iterable[str | Sequence[str]]) -> Any:
        """One result a text, from the model's task head.

        A classifier takes texts or pairs and gives a `Classification`. A tagger takes texts or lists of
        words and gives a list of `Entity`. A span head takes (question, context) pairs and gives an `Answer`.
        """
        model, listed = self.model, strings_or_lists(texts)
        head = self.head()
        assert not isinstance(model, ELMo)
        if head == "token":
            return _like(texts, heads.tag(model, self.tokenizer, split_words(listed)))
        if head == "sequence":
            return _like(texts, heads.classify(model, self.tokenizer, columns(listed)))
        if any(isinstance(text, str) for text in listed):
            raise ValueError("this model finds answers: give it a list of (question, context) pairs")
        return heads.answer(model, self.tokenizer, *columns(listed)) if listed else []

    def inputs_of(self, table: Table, columns: Sequence[str] = ()) -> list[Any]:
        """What `predict` takes for each row of a table: from `columns`, or else from likely names."""
        return table_inputs(table, columns, self.head())

    def head(self) -> str:
        """What `predict` does: "sequence", "token" or "span"."""
        if isinstance(self.model, ELMo) or self.model.config.task is None:
            raise ValueError("this model has no trained head to predict with; `fastlm finetune` trains one")
        return self.model.config.task

    @torch.inference_mode()
    def perplexity(self, text: str, window: int | None = None, stride: int | None = None) -> float:
        """A GPT reads windows of `window` tokens, `stride` apart. Both default to the model's limit."""
        check_text(text)
        if not isinstance(self.model, ELMo):
            return gpt_perplexity(self._predictor(GPT, "perplexity"), self.tokenizer, text, window, stride)
        if window is not None or stride is not None:
            raise ValueError("ELMo carries its state through the whole text, so it takes no window or stride")
        return elmo_perplexity(self.model, self.tokenizer, text)

    def _new_tokens(
        self, prompts: list[str], steps: int, sampling: Sampling, cuda_graph: bool
    ) -> Iterator[tuple[int, list[int]]]:
        model = self._predictor(GPT, "generating text")
        ids = generation.prompt_ids(model, self.tokenizer, prompts, steps)
        decoder = GraphDecoder if cuda_graph and model.device.type == "cuda" else Decoder
        return generation.new_tokens(model, ids, steps, sampling, decoder)

    def _predictor(self, kind: type[Kind], task: str) -> Kind:
        """The model, provided that it is of this kind and still predicts tokens."""
        model = self.model
        if not isinstance(model, kind) or not model.config.lm_head or model.config.task:
            raise ValueError(
                f"this {type(model).__name__} has no trained head for {task}, which takes a {kind.__name__} "
                "that predicts tokens"
            )
        return model

    @cached_property
    def _frame(self) -> Frame:
        return Frame(self.tokenizer)

    @cached_property
    def _pooling(self) -> Pooling:
        model = self.model
        assert not isinstance(model, ELMo)
        return Pooling(model.companions, model.config.width, model.config.max_length, model.device)


def _like(texts: Any, results: Any) -> Any:
    return results[0] if isinstance(texts, str) else results
