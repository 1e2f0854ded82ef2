import csv
import json
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import fastlm
from fastlm.cli import main
from fastlm.training import train_on_texts
from fastlm.training.finetune import finetune, metrics
from fastlm.training.finetune.objective import Objective
from fastlm.training.finetune.run import prepare
from tests.training.finetune.toys import tune, write_task


def weights(folder):
    return {
        (path.parent == folder, name): x
        for path in folder.rglob("*.safetensors")
        for name, x in load_file(path).items()
    }


@pytest.mark.parametrize("task", ["pairs", "regression", "tagging"])
def test_transformers_loads_a_bert_and_gives_the_same_results(base, task, tmp_path):
    import transformers

    folder = tune(base("bert"), task, tmp_path, steps=3).folder
    kind = getattr(transformers, f"AutoModelFor{'Token' if task == 'tagging' else 'Sequence'}Classification")
    theirs, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    texts = ("it was Oslo", "so great")[: 1 + (task == "pairs")]
    logits = theirs(**transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")).logits[
        0
    ]
    (ours,) = fastlm.load(folder).predict([texts if task == "pairs" else texts[0]])
    if task == "tagging":
        tags = [theirs.config.id2label[index] for index in logits[1:-1].argmax(1).tolist()]
        named = [word for word, tag in zip(texts[0].split(), tags, strict=True) if tag != "O"]
        assert " ".join(entity.text for entity in ours).split() == named
    else:
        scores = (logits.softmax(0) if task == "pairs" else logits).tolist()
        assert ours.scores == pytest.approx(
            dict(zip(theirs.config.id2label.values(), scores, strict=True)), 1e-4
        )


@pytest.mark.parametrize("task", ["pairs", "regression", "tagging"])
def test_the_same_recipe_in_transformers_ends_at_the_same_loss(base, task, tmp_path):
    from benchmarks.finetune_peer import run

    options = {"steps": 5, "learning_rate": 5e-3, "precision": "float32"}
    ours = tune(base("bert"), task, tmp_path, **options)
    theirs = run(base("bert"), tmp_path / f"{task}.jsonl", **options)
    assert theirs["loss"] == pytest.approx(ours.after["loss"], rel=1e-3)


def test_gpt_adds_half_its_language_model_loss(base, tmp_path):
    file = write_task("classification", tmp_path / "a.jsonl")
    plain, _ = prepare(base("gpt"), file, lm_weight=0, batch_size=1)
    both, _ = prepare(base("gpt"), file, batch_size=1)
    gpt, ids = both.model.base, torch.tensor([both.data.batch(0, 1, 0)[0].rows[0].ids])
    expected = torch.nn.functional.cross_entropy(
        gpt.lm_logits(gpt(ids).last_hidden_state)[0, :-1], ids[0, 1:]
    )
    torch.testing.assert_close(both.batch(0, 0, 1).loss() - plain.batch(0, 0, 1).loss(), 0.5 * expected)


@pytest.mark.parametrize(("kind", "task"), [("gpt", "choice"), ("gpt", "tagging"), ("bert", "span")])
def test_shares_of_a_batch_add_up_to_its_loss(base, kind, task, tmp_path):
    objective, _ = prepare(base(kind), write_task(task, tmp_path / "a.jsonl"), batch_size=5)
    whole = objective.batch(0, 0, 1)
    for parts in (2, 7):
        shares = [objective.batch(0, part, parts) for part in range(parts)]
        torch.testing.assert_close(sum(x.loss() * x.labels / whole.labels for x in shares), whole.loss())


def test_elmo_learns_only_its_layer_weights_and_head(base, tmp_path):
    before = fastlm.ELMo.from_pretrained(base("elmo")).state_dict()
    after = fastlm.ELMo.from_pretrained(tune(base("elmo"), "tagging", tmp_path, steps=3).folder).state_dict()
    assert {name for name in before if not before[name].equal(after[name])} == {"mix.weights", "mix.gamma"}


def test_held_out_rows_are_unseen_and_each_epoch_takes_every_other_row(base, tmp_path):
    objective, _ = prepare(base("bert"), write_task("classification", tmp_path / "a.jsonl"))
    data = objective.data
    epochs = [[x.example for step in range(9) for x in data.batch(first + step, 17, 0)] for first in (0, 9)]
    assert epochs[0] != epochs[1]
    held = [item.example for item in data.held_out]
    assert len(held) == 16
    assert sorted(epochs[0] + held) == sorted(epochs[1] + held) == list(range(160))
    assert not {data.examples[n].texts for n in held} & {data.examples[n].texts for n in epochs[0]}


@pytest.mark.parametrize("kind", ["gpt", "elmo"])
def test_a_resumed_run_ends_with_the_same_weights(base, kind, tmp_path, monkeypatch):
    options, batch = {"steps": 6, "batch_size": 40}, Objective.batch
    unbroken = tune(base(kind), "similarity", tmp_path, out=tmp_path / "unbroken", **options)

    def interrupting(self, step, part, parts):
        if step == 4:
            signal.raise_signal(signal.SIGINT)
        return batch(self, step, part, parts)

    with monkeypatch.context() as patch:
        patch.setattr(Objective, "batch", interrupting)
        with pytest.raises(KeyboardInterrupt):
            tune(base(kind), "similarity", tmp_path, **options)
    resumed = tune(base(kind), "similarity", tmp_path, resume=True, **options)
    torch.testing.assert_close(weights(resumed.folder), weights(unbroken.folder), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["bert", "gpt", "elmo"])
def test_a_fine_tuned_model_learns_another_task_in_bfloat16(base, kind, tmp_path):
    first = tune(base(kind), "choice", tmp_path, steps=1, out=tmp_path / "first")
    second = tune(first.folder, "tagging", tmp_path, steps=2, precision="bfloat16")
    lm = fastlm.load(second.folder, dtype="bfloat16")
    assert lm.task.labels == ("B-city", "I-city", "O")
    assert {entity.label for entity in lm.predict("it was Oslo")} <= {"city"}


@pytest.mark.parametrize(
    ("kind", "task", "options", "message"),
    [
        ("gpt", "span", {}, "need a BERT"),
        ("bert", "pairs", {"lm_weight": 0.5}, "is for GPT"),
        ("bert", "pairs", {"max_length": 25}, "limit of 24"),
        ("bert", "pairs", {"max_length": 4}, "no room"),
        ("bert", "pairs", {"epochs": 2}, "not both"),
        ("bert", "pairs", {"label": "verdict"}, "no column 'verdict'; it has 'premise'"),
        ("bert", "pairs", {"task": "sorting"}, "--task must be one of"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(base, kind, task, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        finetune(base(kind), write_task(task, tmp_path / "a.jsonl"), tmp_path / "out", steps=1, **options)
    assert not (tmp_path / "out").exists()


def test_cut_rows_and_lone_labels_are_reported(base, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\nso,x\nit,x\n{'the ' * 30},n/a\n")
    notes = "\n".join(prepare(base("bert"), tmp_path / "a.csv")[0].data.notes)
    assert "1 text was cut" in notes
    assert "line 4: no other row has the label 'n/a'" in notes
    assert "too few rows to hold any out" in notes


def test_a_later_format_is_refused(base, tmp_path):
    path = tune(base("bert"), "pairs", tmp_path, steps=1).folder / "0_Task" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fastlm_format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        fastlm.load(tmp_path / "out")


def test_metrics():
    found = metrics.class_metrics([0, 0, 1, 2], [0, 1, 1, 1])
    assert found == pytest.approx({"accuracy": 0.5, "macro_f1": (2 / 3 + 1 / 2 + 0) / 3})
    found = metrics.number_metrics([1, 2, 2, 7], [1, 2, 3, 4])
    assert found == pytest.approx({"pearson": 9 / 110**0.5, "spearman": 0.9**0.5, "rmse": 2.5**0.5})


def test_the_command_line_trains_on_a_spreadsheets_export_and_labels_a_new_file(base, tmp_path, capsys):
    rows = map(json.loads, write_task("classification", tmp_path / "a.jsonl").read_text().splitlines())
    lines = [
        "影评;",
        "Meinung;Urteil",
        *(f"{x['text']};{'好' if x['label'] == '01' else 'NA'}" for x in rows),
    ]
    (tmp_path / "a.csv").write_bytes("\r\n".join(lines).encode("gbk"))
    (tmp_path / "new.csv").write_text("id,meinung,note\n1,it was great,=1+1\n2,so awful,\n")
    command = ["finetune", str(base("bert")), str(tmp_path / "a.csv"), "--out", str(tmp_path / "out")]
    assert main(command) == 1
    assert "--encoding" in capsys.readouterr().err

    command += ["--encoding", "gbk", "--steps", "40", "--learning-rate", "5e-3", "--precision", "float32"]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "from column 'Meinung', predict column 'Urteil' (2 labels: NA, 好)" in printed.err
    assert "skipped the title" in printed.err
    assert "accuracy 1.0000" in printed.out
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err

    assert main(["predict", str(tmp_path / "out"), "--file", str(tmp_path / "new.csv")]) == 0
    labelled = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(row["note"], row["predicted_label"]) for row in labelled] == [("'=1+1", "好"), ("", "NA")]


def test_the_command_line_predicts_choices_from_a_file(base, tmp_path, capsys):
    folder = tune(base("gpt"), "choice", tmp_path).folder
    assert main(["predict", str(folder), "--file", str(write_task("choice", tmp_path / "new.jsonl", 5))]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["predicted_label"] for row in rows] == [row["answer"] for row in rows] != []


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
@pytest.mark.parametrize(("kind", "task"), [("bert", "span"), ("gpt", "similarity"), ("elmo", "pairs")])
def test_two_processes_train_as_one_does(base, kind, task, mode, tmp_path):
    alone = tune(base(kind), task, tmp_path, steps=4, out=tmp_path / "alone")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["finetune", base(kind), tmp_path / f"{task}.jsonl", "--out", tmp_path / "out", *mode]
    options = ["--steps", "4", "--learning-rate", "5e-3", "--precision", "float32", "--device", "cpu"]
    subprocess.run(
        [*launch, "--nproc-per-node", "2", "-m", "fastlm", *command, *options], check=True, timeout=300
    )
    together = json.loads((tmp_path / "out" / "training.json").read_text())["result"]["after"]
    # ELMo's head has dropout, whose masks depend on how a batch is divided.
    assert together["loss"] == pytest.approx(alone.after["loss"], rel=0.2 if kind == "elmo" else 1e-3)
    assert fastlm.load(tmp_path / "out").task == fastlm.load(alone.folder).task


def test_pretraining_a_fine_tuned_elmo_leaves_its_head_behind(base, tmp_path):
    tuned, out = tune(base("elmo"), "classification", tmp_path, steps=1).folder, tmp_path / "onward"
    train_on_texts("elmo", ["the film was great\n" * 60], out, start=tuned, steps=1, progress=False)
    assert not (out / "0_Task").exists()
