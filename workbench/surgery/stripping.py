"""What `finalize` does about LoRA, checkpointing and shared blocks."""

from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.state.lora_layer import adapters_of
from workbench.model.structure.tree import Tree
from workbench.surgery import lora, parts
from workbench.surgery.checkpointing import stop_recomputing
from workbench.surgery.library_saving import stop_saving_copies


def strip(tree: Tree, journal: Journal) -> tuple[list[str], list[str]]:
    """Returns the names that changed, and notes."""
    layers, notes = parts.each_once(tree.layers.values()), []
    if adapted := [layer for layer in layers if adapters_of(layer.module)]:
        notes += [f"Merged LoRA into {counted(len(adapted), 'layer')}.", *lora.merge(adapted, tree, journal)]
    lora.drop_idle_hooks(tree.model, journal)  # of a LoRA that was replaced
    if checkpointed := stop_recomputing(layers, journal):
        notes.append(f"Activation checkpointing is off in {quoted(checkpointed)}.")
    if saving := stop_saving_copies(layers, journal):
        notes.append("save_pretrained now refuses the blocks that share parameters. Call it before finalize.")
    return [*(layer.path for layer in adapted), *checkpointed, *saving], notes


def remaining(tree: Tree) -> list[str]:
    """The layers whose classes are ours, and that nothing in PyTorch can stand in for."""
    return [path for path, layer in tree.layers.items() if type(layer.module).__module__.startswith("workbench.")]
