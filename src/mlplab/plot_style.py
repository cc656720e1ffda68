"""The matplotlib style of all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context

BLUE, ORANGE, GRAY = "#2a6fbb", "#e07b1a", "#666666"
RC_PARAMS: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.usetex": False,
    "text.parse_math": False,  # a class name can contain $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts
    "svg.fonttype": "none",  # the browser renders the text, in any script
    "svg.hashsalt": "mlplab",  # deterministic element ids
}


@contextmanager
def use_plot_style(overrides: dict[str, Any] | None = None) -> Iterator[None]:
    """Apply RC_PARAMS and `overrides`, and suppress warnings about missing glyphs."""
    with rc_context(RC_PARAMS | (overrides or {})), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def truncate_label(text: str, max_length: int = 18) -> str:
    """Fit `text` on one line by removing its middle, because long names usually differ at their ends."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
