"""Matplotlib figures, made without its global state, and maps laid over pictures."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from scipy.ndimage import gaussian_filter

from diki.data.labels import valid_text


class Panel(NamedTuple):
    picture: Image.Image | None  # None if its file is gone
    heading: str
    caption: str


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def literal(text: str) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return valid_text(text).replace("$", r"\$")


def png(figure: Figure) -> bytes:
    encoded = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it shows as a box
        figure.savefig(encoded, format="png", metadata={"Software": None})
    return encoded.getvalue()


def overlay(picture: Image.Image, relevance: np.ndarray, peak: float = 1.0) -> Image.Image:
    """ALBEF's display: upsample, blur, scale to m in [0, peak], and blend in jet(m) by m^0.7."""
    heat = Image.fromarray(_unit(relevance)).resize(picture.size, Image.Resampling.BICUBIC)
    level = peak * _unit(
        gaussian_filter(np.asarray(heat).clip(0), 0.28 * picture.width / relevance.shape[1])
    )
    share = level[..., None] ** 0.7
    blend = (1 - share) * np.asarray(picture) + share * 255 * colormaps["jet"](level)[..., :3]
    return Image.fromarray(blend.astype(np.uint8))


def contact_sheet(rows: Sequence[Sequence[Panel]]) -> bytes:
    columns = max(map(len, rows))
    figure = new_figure(2.6 * columns, 3.2 * len(rows))
    grid = figure.add_gridspec(len(rows), columns)
    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            axes = figure.add_subplot(grid[row, column], box_aspect=1)
            if panel.picture:
                axes.imshow(panel.picture)
            else:
                axes.text(0.5, 0.5, "No file to show", ha="center", color="grey")
            axes.set(xticks=[], yticks=[])
            axes.set_title(_fitted(panel.heading, 1), fontsize=9, fontweight="bold")
            axes.set_xlabel(_fitted(panel.caption, 2), fontsize=9)
    return png(figure)


def _fitted(text: str, lines: int) -> str:
    return literal(textwrap.fill(text, 28, max_lines=lines, placeholder="…"))


def _unit(values: np.ndarray) -> np.ndarray:
    return ((values - values.min()) / (np.ptp(values) or 1)).astype(np.float32)
