import subprocess
import sys
from pathlib import Path

import pytest
from importlinter.cli import lint_imports

ROOT = Path(__file__).resolve().parents[1]


def modules_after(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def test_imports_run_one_way():
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import fastlm.cli; fastlm.cli.main(['--help'])", {"torch", "numpy"}),
        (
            "import fastlm, torch; fastlm.nn.LSTM(2, 2)(torch.ones(1, 1, 2)); fastlm.GPT, fastlm.ELMo",
            {"triton", "transformers", "matplotlib", "h5py", "torch._dynamo"},
        ),
    ],
)
def test_heavy_packages_load_only_when_needed(code, heavy):
    assert not heavy & set(modules_after(code))
