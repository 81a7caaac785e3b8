"""What `finalize` does about LoRA, frozen rows and checkpointing."""

from workbench.errors import quoted
from workbench.surgery.journal import Journal
from workbench.surgery.rebuilding import lora, parts
from workbench.surgery.rebuilding.checkpointing import stop_recomputing
from workbench.surgery.rebuilding.held_rows import SetRows, own_rows
from workbench.surgery.rebuilding.inserting import Extended
from workbench.surgery.rebuilding.lora_layer import lora_of
from workbench.surgery.rebuilding.low_rank import Factorized
from workbench.surgery.report import counted
from workbench.surgery.tree import Tree


def strip(tree: Tree, journal: Journal) -> tuple[list[str], list[str]]:
    """Returns the paths that changed, and notes."""
    layers = parts.each_once(tree.layers.values())
    adapted = [layer for layer in layers if lora_of(layer.module)]
    notes = [f"Merged LoRA into {counted(len(adapted), 'layer')}."] * bool(adapted) + lora.merge(adapted, tree, journal)
    with_rows = [layer for layer in layers if own_rows(layer.module)]
    for layer in with_rows:
        journal.record(SetRows(layer.module, {}))
    if with_rows:
        notes.append(f"Every row of {quoted(layer.path for layer in with_rows)} can now train.")
    if checkpointed := stop_recomputing(layers, journal):
        notes.append(f"{quoted(checkpointed)} keeps its activations again.")
    return [layer.path for layer in (*adapted, *with_rows)] + checkpointed, notes


def remaining(tree: Tree) -> list[str]:
    """The layers whose classes are ours, and that nothing in PyTorch can stand in for."""
    return [path for path, layer in tree.layers.items() if isinstance(layer.module, Extended | Factorized)]
