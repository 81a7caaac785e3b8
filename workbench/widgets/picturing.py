"""Python's side of the heat map of a tensor, which `static/blocks/picture.js` draws."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import traitlets

from workbench.checkpoints.stored import StoredTensor
from workbench.views.outline import shape_text
from workbench.views.tensor_picture import TensorPicture, Window
from workbench.widgets import assets, blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel


class PicturingPanel(Panel):
    """A panel with a heat map of the tensor that is named by `tensor`. The browser asks for the part in view."""

    tensor = traitlets.Unicode("").tag(sync=True)

    _css = assets.styles("screen.css", "panel.css", "looking.css")
    _picture: TensorPicture | None = None
    _pictured: Hashable = None
    _serial = 0  # tells the browser that the values are others

    def picture(
        self, names: Sequence[str], stored: Callable[[str], StoredTensor], *, close_up: bool = False
    ) -> Block | None:
        """The heat map of one of `names`, with a list to choose from. It reads no values."""
        if not names:
            return None
        if self.tensor not in names:
            self.tensor = names[0]
        if self._picture is None or self._pictured != (self.tensor, self._revision()):
            self._picture, self._pictured = TensorPicture(stored(self.tensor)), (self.tensor, self._revision())
            self._serial += 1
        picture, shape = self._picture, self._picture.tensor.shape
        label = shape_text(shape) if shape else "a scalar"
        if len(shape) > 2:
            label = f"{shape_text(shape[: picture.split])} down, {shape_text(shape[picture.split :])} across"
        label += ", as magnitudes" * picture.tensor.dtype.is_complex
        fields = {"name": self.tensor, "label": label, "size": [picture.rows, picture.columns], "close_up": close_up}
        listed = {name: name for name in (*names[:MOST_ROWS], self.tensor)}
        choice = blocks.choice("tensor", "Heat map of", listed)
        return blocks.stack(choice, {"type": "picture", "serial": self._serial, **fields})

    @property
    def is_picture_due(self) -> bool:
        """Whether the browser has yet to get its first cells."""
        return self._picture is not None and not self._picture.is_surveyed

    def answer(self, question: dict[str, Any]) -> tuple[Any, list[bytes]]:
        picture, window = self._picture, Window(*map(int, question["window"]))
        if picture is None or question["serial"] != self._serial:
            return None, []  # a drawing with another tensor is on its way
        if "cells" not in question:
            return picture.describe(window), []
        cells, survey = picture.cells(window, *map(int, question["cells"])), picture.survey
        shades = np.clip(cells.extremes, -survey.limit, survey.limit) / survey.limit
        # Rounded away from zero, so that a sign survives, and only none and all are drawn as none and all.
        signed = (np.sign(cells.extremes) * np.maximum(np.abs(shades) * 127, 1)).astype(np.int8)
        zeros = np.where(cells.zeros > 0, np.maximum(cells.zeros * 255, 1), 0).astype(np.uint8)
        norms = [(picture.norms(cells, axis) * 255).round().astype(np.uint8) for axis in (0, 1)]
        answer = {"window": cells.window, "step": cells.step, "limit": survey.limit, "spots": survey.spots}
        return answer, [each.tobytes() for each in (signed, cells.kinds, zeros, *norms)]

    def retire(self, reason: str) -> None:
        self._picture = None
        super().retire(reason)
