"""transformers' names for our options and weights: one table for each family of checkpoints."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    prefix: str  # of the backbone's weights in a checkpoint with a head
    classes: dict[str, str]  # by head
    options: dict[str, tuple[str, Any]]  # our field: their key, and its default
    backbone: dict[str, str]  # our module: theirs
    block_prefix: str
    block: dict[str, str]  # several names, split by spaces, are stacked into one weight
    heads: dict[str, str]  # a key "task:module" holds for that task alone
    head_dropout: dict[str, tuple[str, float | None]]  # by task: their key, and its default
    activations: dict[str, str]  # theirs: ours
    fixed: dict[str, Any] = field(default_factory=dict)  # our fields that the family leaves no choice in
    transposed: bool = False  # block weights are stored (in, out)


# Options that change the result, with the only value that is implemented.
REQUIRED = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def _classes(stem: str, lm: str) -> dict[str, str]:
    suffixes = {"sequence": "ForSequenceClassification", "token": "ForTokenClassification"}
    suffixes |= {"span": "ForQuestionAnswering", "lm": lm, "none": "Model"}
    return {head: stem + suffix for head, suffix in suffixes.items()}


def _shared(vocab_size: int, pad: int | None, bos: int | None = None, eos: int | None = None) -> dict:
    return {
        "vocab_size": ("vocab_size", vocab_size),
        "pad_id": ("pad_token_id", pad),
        "bos_id": ("bos_token_id", bos),
        "eos_id": ("eos_token_id", eos),
        "init_std": ("initializer_range", 0.02),
        "tie_embeddings": ("tie_word_embeddings", True),
        "problem_type": ("problem_type", None),
    }


_GPT_OPTIONS = {
    "width": ("n_embd", 768),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "eps": ("layer_norm_epsilon", 1e-5),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "embedding_dropout": ("embd_pdrop", 0.1),
}
_GPT2 = Family(
    prefix="transformer.",
    classes=_classes("GPT2", "LMHeadModel"),
    options={
        **_shared(50257, None, 50256, 50256),
        **_GPT_OPTIONS,
        "max_length": ("n_positions", 1024),
        "inner_width": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "scale_by_width": ("scale_attn_weights", True),
        "scale_by_depth": ("scale_attn_by_inverse_layer_idx", False),
    },
    backbone={"tokens": "wte", "positions": "wpe", "final_norm": "ln_f"},
    block_prefix="h",
    block={
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "attention_norm": "ln_1",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "feed_forward_norm": "ln_2",
    },
    heads={
        "output": "lm_head",
        "sequence:task_head": "score",
        "token:task_head": "classifier",
        "span:task_head": "qa_outputs",
    },
    head_dropout={"token": ("classifier_dropout", 0.1)},
    activations=_ACTIVATIONS,
    transposed=True,
)
_GPT = replace(
    _GPT2,
    classes=_classes("OpenAIGPT", "LMHeadModel"),
    options={
        **_shared(40478, None),
        **_GPT_OPTIONS,
        "max_length": ("n_positions", 512),
        "activation": ("afn", "gelu"),
    },
    backbone={"tokens": "tokens_embed", "positions": "positions_embed"},
    activations={"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"},
    fixed={"scale_by_width": True, "scale_by_depth": False, "inner_width": None},
)

_BERT_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
_BERT_TASKS = {
    "sequence:task_head": "classifier",
    "token:task_head": "classifier",
    "span:task_head": "qa_outputs",
}
_BERT = Family(
    prefix="bert.",
    classes=_classes("Bert", "ForMaskedLM")
    | {"both": "BertForPreTraining", "next": "BertForNextSentencePrediction"},
    options={
        **_shared(30522, 0),
        "max_length": ("max_position_embeddings", 512),
        "width": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 12),
        "inner_width": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "segments": ("type_vocab_size", 2),
    },
    backbone=_BERT_EMBEDDINGS | {"segments": "embeddings.token_type_embeddings", "pooler": "pooler.dense"},
    block_prefix="encoder.layer",
    block={
        "qkv": "attention.self.query attention.self.key attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    heads={
        **_BERT_TASKS,
        "lm_dense": "cls.predictions.transform.dense",
        "lm_norm": "cls.predictions.transform.LayerNorm",
        "output_bias": "cls.predictions.bias",
        "output": "cls.predictions.decoder",
        "next_sentence": "cls.seq_relationship",
    },
    head_dropout=dict.fromkeys(("sequence", "token"), ("classifier_dropout", None)),
    activations=_ACTIVATIONS,
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta.",
    classes=_classes("Roberta", "ForMaskedLM"),
    options=_BERT.options | _shared(50265, 1, 0, 2),
    heads={
        **_BERT_TASKS,
        "sequence:pooler": "classifier.dense",
        "sequence:task_head": "classifier.out_proj",
        "lm_dense": "lm_head.dense",
        "lm_norm": "lm_head.layer_norm",
        "output_bias": "lm_head.bias",
        "output": "lm_head.decoder",
    },
)
_DISTILBERT = Family(
    prefix="distilbert.",
    classes=_classes("DistilBert", "ForMaskedLM"),
    options={
        **_shared(30522, 0),
        "max_length": ("max_position_embeddings", 512),
        "width": ("dim", 768),
        "layers": ("n_layers", 6),
        "heads": ("n_heads", 12),
        "inner_width": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    backbone=_BERT_EMBEDDINGS,
    block_prefix="transformer.layer",
    block={
        "qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    },
    heads={
        **_BERT_TASKS,
        "pooler": "pre_classifier",
        "lm_dense": "vocab_transform",
        "lm_norm": "vocab_layer_norm",
        "output_bias": "vocab_projector.bias",
        "output": "vocab_projector",
    },
    head_dropout={
        "sequence": ("seq_classif_dropout", 0.2),
        "span": ("qa_dropout", 0.1),
        "token": ("dropout", 0.1),
    },
    activations=_ACTIVATIONS,
    fixed={"segments": 0, "eps": 1e-12},
)

FAMILIES = {
    "gpt2": _GPT2,
    "openai-gpt": _GPT,
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, classes=_classes("XLMRoberta", "ForMaskedLM")),
    "distilbert": _DISTILBERT,
}
