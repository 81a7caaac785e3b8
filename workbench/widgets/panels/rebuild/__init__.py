"""The Rebuild tab: several tools, of which one is open."""

from collections.abc import Iterator

import traitlets

from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.panels.rebuild.outputs import OutputTools
from workbench.widgets.panels.rebuild.structure import StructureTools
from workbench.widgets.panels.rebuild.tools import NothingPicked
from workbench.widgets.panels.rebuild.weights import WeightTools

_TOOLS = {
    "activations": "Look at activations",
    "features": "Tap features",
    "assemble": "Assemble a new model",
    "insert": "Insert a layer",
    "duplicate": "Duplicate a block",
    "lora": "LoRA",
    "factorize": "Factorize by SVD",
    "fold": "Fold BatchNorm",
    "embedding": "Resize the embedding",
    "rows": "Freeze rows",
    "checkpoint": "Checkpoint activations",
}


class RebuildPanel(OutputTools, StructureTools, WeightTools):
    """The edits that rebuild a model, and the views that help to choose them. `tool` is the one that is open."""

    title = "Rebuild"
    tab_group = "Edit"
    position = 42
    previewed = ("rank",)
    tool = traitlets.Enum(list(_TOOLS), "activations").tag(sync=True)

    def draw(self) -> Iterator[Block]:
        yield blocks.choice("tool", "Tool", _TOOLS)
        try:
            yield from getattr(self, f"_draw_{self.tool}")()
        except NothingPicked as hint:
            yield blocks.text(str(hint), "muted")

    def _context(self) -> object:
        return super()._context(), self.tool
