"""GPT's and BERT's behaviour on hard inputs, on every backend and under PyTorch's wrappers."""

import copy

import pytest
import torch
import transformers

import fastlm
from tests.models.oracle import LIMIT, VOCAB, assert_close, gradients, padded_batch, tiny

both = pytest.mark.parametrize("kind", [fastlm.GPT, fastlm.BERT])


def loss_and_gradients(model, call=None, **inputs):
    model.zero_grad()
    loss = (model if call is None else call)(**inputs).loss
    loss.backward()
    return {name: value.cpu() for name, value in ({"loss": loss} | gradients(model)).items()}


def training_inputs(kind):
    ids, mask, labels = padded_batch()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if kind is fastlm.BERT:
        labels[:, ::2] = -100
        inputs["next_sentence_label"] = torch.tensor([0, 1, 0])
    return inputs


@both
def test_a_whole_model_agrees_with_the_reference(kind, backend):
    model, inputs = tiny(kind, dropout=0.1).to(backend), training_inputs(kind)  # the inputs stay on the host
    torch.manual_seed(1)
    got = loss_and_gradients(model, **inputs)
    torch.manual_seed(1)
    with fastlm.backend("reference"):
        assert_close(got, loss_and_gradients(model, **inputs))


@pytest.mark.parametrize("family", ["gpt2", "openai-gpt"])
def test_gpt_cannot_see_the_word_it_predicts(family):
    model, (ids, _, _) = tiny(fastlm.GPT, family=family), padded_batch((8,))
    changed = ids.clone()
    changed[0, 4] = 1
    moved = (model(ids).logits != model(changed).logits).any(-1)
    assert moved.tolist() == [[False] * 4 + [True] * 4]


@both
def test_padding_on_either_side_changes_nothing(kind):
    model, (ids, _, _) = tiny(kind).eval(), padded_batch((LIMIT,))
    alone = model(ids, labels=ids)
    for left, right in [(3, 0), (0, 3), (1, 2)]:
        padded = torch.nn.functional.pad(ids, (left, right), value=VOCAB + 5)
        real = padded < VOCAB
        out = model(padded, real, labels=padded)
        assert_close(out.logits[real], alone.logits[0])
        assert_close(out.loss, alone.loss)
        assert not out.logits[~real].any()
        assert not out.last_hidden_state[~real].any()


@both
def test_an_empty_row_and_a_batch_without_labels_give_zero(kind):
    model, (ids, mask, _) = tiny(kind), padded_batch((4, 0))
    results = loss_and_gradients(model, input_ids=ids, attention_mask=mask, labels=torch.full_like(ids, -100))
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("left", [True, False])
@torch.no_grad()
def test_cached_decoding_of_unequal_prompts_equals_each_alone(left, backend):
    model, (ids, mask, _) = tiny(fastlm.GPT).eval().to(backend), padded_batch((5, 2, 3))
    ids, mask = (ids.flip(1), mask.flip(1)) if left else (ids, mask)
    texts = [row[real.bool()] for row, real in zip(ids, mask, strict=True)]
    cache = model.new_cache(7)
    logits = model(ids, mask, cache=cache).next_token_logits
    for kept in ([0, 1, 2], [2, 1]):
        chosen = logits[kept].argmax(-1, keepdim=True)
        texts = [torch.cat([texts[row], token.cpu()]) for row, token in zip(kept, chosen, strict=True)]
        for layer in cache:
            layer.keep(torch.tensor(kept))
        logits = model(chosen, cache=cache).next_token_logits
        with fastlm.backend("reference"):
            assert_close(logits, torch.stack([model(text[None]).logits[0, -1] for text in texts]))
    with pytest.raises(ValueError, match="cache holds 7 tokens"):
        model(chosen, cache=cache)


def test_end_of_text_labels_count_when_it_is_also_the_padding():
    model = tiny(fastlm.GPT, pad_id=2, eos_id=2).eval()
    ids, mask = torch.tensor([[5, 2, 2]]), torch.tensor([[1, 1, 0]])
    out = model(ids, mask, ids)
    assert_close(out.loss, -out.logits[0, 0].log_softmax(0)[2])


@both
def test_every_label_weighs_the_same_across_micro_batches(kind):
    model, (ids, mask, labels) = tiny(kind), padded_batch((2, 4))
    count = (labels[:, int(kind is fastlm.GPT) :] != -100).sum()
    parts = [model(ids[[i]], mask[[i]], labels=labels[[i]], num_items_in_batch=count).loss for i in (0, 1)]
    assert_close(sum(parts), model(ids, mask, labels=labels).loss)


@both
@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"input_ids": torch.ones(1, LIMIT + 1).long()}, ValueError, f"limit of {LIMIT} tokens"),
        ({"input_ids": torch.tensor([[1, VOCAB]])}, ValueError, f"vocabulary of {VOCAB}"),
        ({"input_ids": torch.tensor([[-1, 1]])}, ValueError, f"vocabulary of {VOCAB}"),
        ({"input_ids": torch.ones(1, 2)}, TypeError, "integers"),
        ({"input_ids": [[1, 2]]}, TypeError, "tensor"),
        ({"input_ids": torch.tensor([1, 2])}, ValueError, "batch, length"),
        ({"attention_mask": torch.ones(1, 3)}, ValueError, "mask has shape"),
        ({"attention_mask": torch.tensor([[0, -1e9]])}, ValueError, "1 .* on real tokens"),
        ({"labels": torch.tensor([1])}, ValueError, "labels has shape"),
        ({"labels": torch.tensor([[1, VOCAB]])}, ValueError, str(VOCAB)),
        (
            dict.fromkeys(["start_positions", "end_positions"], torch.tensor([0])),
            ValueError,
            "no trained head",
        ),
    ],
)
def test_bad_input_is_named(kind, inputs, error, message):
    with pytest.raises(error, match=message):
        tiny(kind)(**{"input_ids": torch.tensor([[1, 2]])} | inputs)


@both
def test_logits_are_computed_when_read_as_the_call_would_have(kind, monkeypatch):
    model, (ids, _, _) = tiny(kind), padded_batch()
    assert model(ids, labels=ids).logits is None
    calls, lm_logits = [], model.lm_logits
    monkeypatch.setattr(model, "lm_logits", lambda hidden: calls.append(1) or lm_logits(hidden))
    with torch.no_grad(), torch.autocast("cpu"):
        out, stale = model(ids), model(ids)
    assert not calls
    assert (out.logits.dtype, out.logits.requires_grad, len(calls)) == (torch.bfloat16, False, 1)
    assert all(isinstance(value, torch.Tensor) for value in dict(out).values())
    model.reset_parameters()
    with pytest.raises(RuntimeError, match="weights have changed"):
        stale["logits"]


def test_berts_late_outputs_ignore_a_change_of_mode_and_notice_any_update():
    model, (ids, _, _) = tiny(fastlm.BERT, dropout=0.5).eval(), padded_batch()
    stale = model(ids)
    with torch.no_grad():
        model.lm_dense.weight.add_(1)  # as a step does when the embeddings are frozen
    with pytest.raises(RuntimeError, match="weights have changed"):
        stale["logits"]
    model.set_task("sequence", ["no", "yes"])
    expected, late = model(ids).last_hidden_state, model(ids)
    model.train()
    assert_close(late.last_hidden_state, expected)
    assert all(module.training for module in model.modules())


def test_bert_finishes_few_rows_with_the_same_results():
    model, inputs = tiny(fastlm.BERT), training_inputs(fastlm.BERT)
    assert_close(
        loss_and_gradients(model, **inputs), loss_and_gradients(model, **inputs, output_hidden_states=True)
    )
    rows = []
    model.blocks[-1].down.register_forward_hook(lambda _, __, out: rows.append(len(out)))
    out = model(**inputs)
    assert rows == [(inputs["labels"] != -100).sum() + 3]
    assert_close(out.last_hidden_state, model.eval()(**inputs).last_hidden_state)


@both
def test_checkpointing_keeps_the_gradients_and_the_dropout_masks(kind):
    model, inputs, results, calls = tiny(kind, dropout=0.2), training_inputs(kind), [], []
    model.blocks[0].qkv.register_forward_hook(lambda *_: calls.append(1))
    for every in (0, 1):
        model.gradient_checkpointing_enable(every)
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, **inputs))
    assert_close(*results)
    assert len(calls) == 3


@both
def test_autocast(kind):
    model, inputs = tiny(kind), training_inputs(kind)
    expected = loss_and_gradients(model, **inputs)
    got = loss_and_gradients(model, torch.autocast("cpu")(model), **inputs)
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03)


@both
@pytest.mark.parametrize(
    ("masked", "compiler"),
    [(True, "aot_eager"), (False, "aot_eager"), pytest.param(True, "inductor", marks=pytest.mark.exhaustive)],
)
def test_compiles_to_one_graph_for_any_mask(kind, masked, compiler):
    torch.compiler.reset()
    model, inputs = tiny(kind, layers=1), training_inputs(kind)
    inputs["attention_mask"] = inputs["attention_mask"] if masked else None
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    assert_close(loss_and_gradients(model, compiled, **inputs), loss_and_gradients(model, **inputs))
    if masked:
        inputs["attention_mask"] = padded_batch((2, 7, 1))[1].flip(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(loss_and_gradients(model, compiled, **inputs), loss_and_gradients(model, **inputs))
        assert_close(compiled(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
        with pytest.raises(RuntimeError, match=f"vocabulary of {VOCAB}"):
            compiled(**inputs | {"input_ids": inputs["input_ids"] + VOCAB})


@both
@pytest.mark.parametrize("task", ["sequence", "token", "span"])
def test_a_new_head_trains_every_parameter_and_is_saved(kind, task, tmp_path):
    model, (ids, mask, labels) = tiny(kind), padded_batch()
    assert model.add_tokens(2) == range(VOCAB, VOCAB + 2)
    ids[:, 0] = VOCAB + 1
    model.set_task(task, () if task == "span" else ["no", "yes"])
    targets = {
        "sequence": {"labels": torch.tensor([0, 1, 1])},
        "token": {"labels": labels % 2},
        "span": {"start_positions": torch.tensor([0, 1, 6]), "end_positions": torch.tensor([1, 2, 6])},
    }[task]
    results = loss_and_gradients(model, input_ids=ids, attention_mask=mask, **targets)
    assert results.keys() == {"loss", *model.state_dict()}
    model.save_pretrained(tmp_path)
    loaded = kind.from_pretrained(tmp_path)
    assert (loaded.config.task, loaded.config.labels) == (task, model.config.labels)
    assert_close(loaded(ids, mask, **targets).loss, results["loss"])


def test_gpt_adds_its_language_model_loss_to_a_task():
    model, (ids, mask, _) = tiny(fastlm.GPT), padded_batch()
    lm_loss, labels = model(ids, mask, ids).loss, torch.tensor([0, 1, 1])
    model.set_task("sequence", ["no", "yes"])
    assert_close(model(ids, mask, labels, lm_weight=0.5).loss, model(ids, mask, labels).loss + lm_loss / 2)


@both
def test_trainer_accumulates_evaluates_and_resumes(kind, tmp_path):
    pytest.importorskip("accelerate")
    model, (ids, mask, labels) = tiny(kind), padded_batch((7, 2, 5, 3))
    rows = [
        {"input_ids": i, "attention_mask": m, "labels": y} for i, m, y in zip(ids, mask, labels, strict=True)
    ]
    before = copy.deepcopy(model)
    step = loss_and_gradients(before, input_ids=ids, attention_mask=mask, labels=labels)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        label_names=["labels"],
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(step["loss"].item())
    assert_close(before.tokens.weight - model.tokens.weight, step["tokens.weight"])
    predictions = trainer.predict(rows).predictions
    logits = predictions if kind is fastlm.GPT else predictions[0]
    assert_close(torch.from_numpy(logits), model(ids, mask).logits)

    resumed = transformers.Trainer(tiny(kind), arguments, train_dataset=rows)
    resumed.train(resume_from_checkpoint=True)
    assert_close(resumed.model.state_dict(), model.state_dict())
