import io
import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

import fastlm
from fastlm.cli import main
from fastlm.ops.backends import OPS


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fastlm", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"demo", "info", "train"} <= set(run.stdout.split())
    assert "typer" in run.stderr.split()
    assert "torch" not in run.stderr.split()


def test_info_names_a_backend_for_each_op(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert all(re.search(rf"^  {op} +(cpu|triton|reference)$", out, re.MULTILINE) for op in OPS)
    assert re.search(r"^instruction set +\w+", out, re.MULTILINE)


def test_the_demo_trains_all_three_with_results_and_progress_apart(capsys):
    assert main(["demo", "--steps", "4"]) == 0
    out, err = capsys.readouterr()
    losses = re.findall(r"^(\w+): .* tokens/s\n  held-out loss (\S+) -> (\S+) .*unigram", out, re.MULTILINE)
    assert [kind for kind, before, after in losses if float(after) < float(before)] == ["elmo", "gpt", "bert"]
    assert all(f"\n  {verb} " in out for verb in ("puts", "continues", "fills", "next-sentence accuracy"))
    assert "bert 4/4" in err
    assert "4/4" not in out


def test_train_reads_several_files_in_the_given_encoding(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(topics["assert"], "utf-16")
    (tmp_path / "b.txt").write_text("气和玉烛，睿化著鸿明。\n" * 20, "utf-16")
    assert (
        main(["train", "bert", "a.txt", "b.txt", "--out", "m", "--steps", "1", "--encoding", "utf-16"]) == 0
    )
    assert capsys.readouterr().out.endswith("saved in m\n")
    assert all(token in (tmp_path / "m/tokenizer.json").read_text("utf-8") for token in ("玉", "assert"))


def test_a_sample_is_escaped_for_a_terminal_that_lacks_its_letters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    (tmp_path / "a.txt").write_text("气和玉烛，睿化著鸿明。\n" * 200, "utf-8")
    assert main(["train", "elmo", "a.txt", "--out", "m", "--steps", "1"]) == 0
    assert b"puts '\\u" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train lstm text.txt --out m", "'lstm' is not one of"),
        ("train gpt text.txt", "--out"),
        ("train gpt text.txt --out m --steps 0", "--steps"),
        ("train gpt text.txt --out m --size huge", "choose from tiny, mini, char-small"),
        ("train gpt text.txt --out m --size mini --from m", "leave out --size"),
        ("train gpt text.txt --out m --from ./absent", "no folder"),
        ("train gpt text.txt --out m --tokenizer words", "takes bpe, characters"),
        ("train gpt text.txt --out m --accumulate 9", "too few rows"),
        ("train gpt text.txt --out m --fsdp", "torchrun"),
        ("train gpt text.txt --out m --device gpu", "not a device"),
        ("train gpt absent.txt --out m", "absent.txt: No such file"),
        ("train gpt . --out m", "Is a directory"),
        ("train gpt text.txt --out text.txt", "must name a folder"),
        ("train gpt text.txt --out text.txt/m", "cannot write to text.txt/m"),
        ("train gpt text.txt --out .", "not empty"),
        ("train bert text.txt --out m", "A blank line ends a document"),
    ],
)
def test_a_mistake_gives_one_line_and_a_failing_status(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(f"Document {number}\n\n" for number in range(200)))
    assert main(arguments.split()) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_running_out_of_memory_gives_one_line(monkeypatch, capsys, allocate):
    monkeypatch.setattr(fastlm, "load", lambda *_: allocate(1 << 58))
    assert main(["fill", "model", "[MASK]"]) == 1
    assert capsys.readouterr().err == "fastlm: out of memory; try a smaller model, batch or input\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("sink", "lines"), [("pipe", 0), ("/dev/full", 1)])
def test_output_that_cannot_be_written_is_not_reported_at_exit(sink, lines):
    program = "from fastlm.cli import app, main; app.command('say')(lambda: print(1)); exit(main(['say']))"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        run = subprocess.run(
            [sys.executable, "-c", program],
            stdout=pipe if sink == "pipe" else full,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert (run.returncode, run.stderr.count(b"\n")) == (1, lines)
