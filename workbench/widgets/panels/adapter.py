"""The Adapter tool."""

from collections.abc import Iterator

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import counted, short_number
from workbench.model.state.lora_layer import LoRA
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action


class AdapterPanel(Panel):
    """Loads the peft folder `source`, lists the model's LoRA, and saves that to `folder`."""

    title = "Adapter"
    tab_group = "Files"
    position = 74
    follows_selection = False
    previewed = ("source", "folder")
    source = traitlets.CUnicode("").tag(sync=True)
    freeze = traitlets.Bool(True).tag(sync=True)
    folder = traitlets.CUnicode("").tag(sync=True)

    def draw(self) -> Iterator[Block]:
        yield blocks.text("Load or save a LoRA adapter, in peft's format", "heading")
        yield blocks.row(
            blocks.entry("source", "From", placeholder="a peft folder or hf://org/name"),
            blocks.checkbox("freeze", "Freeze all else"),
        )
        yield blocks.row(
            blocks.button("Load adapter", "load", False, primary=True),
            blocks.button("Dry run", "load", True, hint="See whether it fits. The model does not change."),
        )
        found = {path: each.module for path, each in self.outline.tree.layers.items() if isinstance(each.module, LoRA)}
        if not found:
            yield blocks.text("The model has no LoRA. Load an adapter, or add one in the Rebuild tool.", "muted")
            return
        size = sum(parameter.numel() for lora in found.values() for parameter in lora.parameters())
        yield blocks.text(f"LoRA on {counted(len(found), 'weight')}, with {short_number(size)} parameters", "heading")
        yield blocks.row(
            blocks.entry("folder", "To", placeholder="a folder"),
            blocks.button("Save adapter", "save"),
            blocks.button("Merge into the weights", "merge"),
        )
        rows = [
            [path[: -len(".lora")], str(lora.A.shape[lora.is_stack]), f"{lora.scale:.4g}"]
            for path, lora in list(found.items())[:MOST_ROWS]
        ]
        label = f"The first {MOST_ROWS}" if len(found) > MOST_ROWS else "Layer by layer"
        yield blocks.table(["Layer", "Rank", "Scale"], rows, label=label)

    @action
    def load(self, dry_run: bool) -> Report:
        return self.wb.load_adapter(_typed(self.source, "From"), freeze=self.freeze, dry_run=dry_run)

    @action
    def save(self) -> Report:
        return self.wb.save_adapter(_typed(self.folder, "To"))

    @action
    def merge(self) -> Report:
        return self.wb.merge_lora()


def _typed(text: str, label: str) -> str:
    if not (path := text.strip().strip("'\"")):  # a copied path often comes in quotes
        raise WorkbenchError(f"Type the adapter's folder into “{label}” first.")
    return path
