"""`fastlm gradflow`."""

import re

import pytest
from matplotlib.image import imread

from fastlm.cli import main


def test_it_draws_the_picture_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gradflow.png").write_text("old")
    assert main(["gradflow", "--overwrite"]) == 0
    assert imread(tmp_path / "gradflow.png").std() > 0.05
    out = capsys.readouterr().out
    verdicts = {
        name: tuple(rest) for name, *rest in re.findall(r"^(.+?) +x\S+ (\w+) +x\S+ (\w+)$", out, re.MULTILINE)
    }
    assert verdicts == {
        **dict.fromkeys(["sigmoid RNN", "tanh + layer norm", "LSTM"], ("vanishes", "vanishes")),
        **dict.fromkeys(["tanh RNN", "ReLU RNN", "tanh + residual in depth"], ("vanishes", "explodes")),
        **dict.fromkeys(
            ["tanh + batch norm", "tanh + residual in time", "LSTM, forget-gate bias 4"], ("holds", "holds")
        ),
    }
    assert "without clipping: the loss overflows" in out
    before, after = map(float, re.search(r"with clipping: the loss goes from (\S+) to (\S+)", out).groups())
    assert after < before / 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "--overwrite"), ("--out flow.txt", "must end in"), ("--out absent/flow.svg", "no folder absent")],
)
def test_a_bad_destination_is_refused_and_nothing_is_lost(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gradflow.png").write_text("old")
    assert main(["gradflow", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
