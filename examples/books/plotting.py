"""Shared figure style and output."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"
BLUE, ORANGE, GREY = "#2563a8", "#d9741c", "#555555"
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def create_figure(
    name: str, size_inches: tuple[float, float], *grid: int, **options: Any
) -> Iterator[Any]:
    """Yield the axes of a new figure, and save it on exit."""
    import matplotlib  # imported here, so that the experiments run without it
    from matplotlib.figure import Figure
    from PIL import Image

    with matplotlib.rc_context(STYLE):
        figure, png = Figure(size_inches, layout="constrained"), BytesIO()
        yield figure.subplots(*grid, **options)
        figure.savefig(png, dpi=120)
    # Quantizing to a palette reduces the file to a third of its size.
    quantized = Image.open(png).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    quantized.save(OUTPUT_DIRECTORY / f"{name}.png", optimize=True)
    print(f"drew docs/figures/{name}.png")
