"""`fastlm info`."""

import platform
from importlib import metadata

import fastlm


def info() -> None:
    """Show versions, instruction set, GPU and the backend each op would use."""
    import torch

    from fastlm.native import instruction_set
    from fastlm.ops.backends import describe

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "fastlm": fastlm.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": next((found.version for found in metadata.distributions(name="triton")), "not installed"),
        "instruction set": instruction_set(),
        "threads": torch.get_num_threads(),
        "GPU": ", ".join(gpus) or "none",
    }
    for name, value in rows.items():
        print(f"{name:<24}{value}")
    for device in ["cpu", "cuda"] if gpus else ["cpu"]:
        print(f"\nbackends on {device}")
        for op, backend in describe(torch.device(device)).items():
            print(f"  {op:<22}{backend}")
