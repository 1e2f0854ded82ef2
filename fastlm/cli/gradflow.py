"""`fastlm gradflow`."""

import io
from pathlib import Path
from typing import Annotated

from typer import Option

_FORMATS = (".png", ".svg", ".pdf")


def gradflow(
    out: Annotated[Path, Option(help="The picture: a .png, .svg or .pdf file.")] = Path("gradflow.png"),
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes the weights and the data.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Draw how gradients vanish and explode, and what cures them."""
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out must end in one of {', '.join(_FORMATS)}, not {out.name!r}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; choose another --out, or pass --overwrite")
    if not out.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {out.parent}")

    from fastlm.gradflow.comparison import STRETCHES, compare
    from fastlm.gradflow.picture import draw

    comparison, picture = compare(seed), io.BytesIO()
    draw(comparison).savefig(picture, format=out.suffix[1:].lower())
    with out.open("wb" if overwrite else "xb") as file:
        file.write(picture.getvalue())
    _row("change for each step back", [f"|W_hh| = {stretch:g}" for stretch in STRETCHES])
    for name, flows in comparison.flows.items():
        _row(name, [f"x{flow.rate:.2f} {flow.verdict}" for flow in flows])
    print(f"\nwithout clipping: {comparison.unclipped}\nwith clipping: {comparison.clipped}\nsaved {out}")


def _row(name: str, cells: list[str]) -> None:
    print((f"{name:<35}" + "".join(f"{cell:<17}" for cell in cells)).rstrip())
