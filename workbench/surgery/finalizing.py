"""Stripping a model of everything that needs this package."""

import dataclasses

from torch import nn

from workbench.base.errors import quoted
from workbench.base.formatting import counted
from workbench.integrations.configs.ties import loses_ties
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state.casts import half_dtype
from workbench.model.state.constraints import CONSTRAINTS
from workbench.model.state.frozen_batch_norm import FrozenBatchNorm
from workbench.model.state.grids import GRIDS
from workbench.model.state.held_norms import FROZEN_STATISTICS
from workbench.model.state.lora_layer import LoRA
from workbench.model.state.masks import MASKS
from workbench.model.structure.tree import Tree
from workbench.surgery import stripping
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.new_layers.placement import put_in_place
from workbench.surgery.pruning.deferred import Remasked
from workbench.surgery.quantizing.deferred import Released, rounding_of
from workbench.surgery.quantizing.releasing import release
from workbench.surgery.report import Report
from workbench.surgery.streaming import Stream


@dataclasses.dataclass(frozen=True, eq=False)
class Finalize(Edit):
    kind = "finalize"
    changes_structure = True
    works_on_shards = True

    def keeps_output(self, context: ModelContext) -> bool:
        if any(grid.scheme.activations for grid in GRIDS.by_name(context.tree()).values()):
            return False  # their rounding ends
        return any(isinstance(each, LoRA | FrozenBatchNorm) for each in context.model.modules())

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        grids = list(GRIDS.by_name(tree))
        # LoRA that does not round moves its weight off the grid, and LoRA that does needs the grid to merge.
        rounding = {id(each.grid) for each in context.model.modules() if isinstance(each, LoRA)}
        planned = release(tree.parameters, journal, but=rounding)
        stripped, notes = stripping.strip(tree, journal)
        tree = context.tree()
        masks = MASKS.by_name(tree)
        journal.zero([tree.parameters[name] for name in masks], list(masks.values()))
        freed = {kind: list(kind.by_name(tree)) for kind in CONSTRAINTS.values()}
        freed[GRIDS] = list(dict.fromkeys([*grids, *planned]))
        journal.restore_constraints({name: {} for name in CONSTRAINTS})
        freed[FROZEN_STATISTICS] = list(dict.fromkeys([*freed[FROZEN_STATISTICS], *_thaw_batch_norms(tree, journal)]))
        freed = {kind: names for kind, names in freed.items() if names}
        ours = stripping.remaining(context.tree())
        outcome = f"still needs this package for the layers {quoted(ours)}" if ours else "no longer needs this package"
        if keeps_ties := any(loses_ties(each) for each in context.model.modules() if "save_pretrained" in vars(each)):
            outcome = "still needs this package, whose save_pretrained keeps ties that the config no longer declares"
        if half := half_dtype(tree):
            outcome = "still needs this package until MixedPrecision ends with to_float32()"
        if not freed and not stripped:
            outcome = outcome if ours or half or keeps_ties else "holds nothing from this package"
            return Report(f"Nothing changed: the model {outcome}.")
        notes += [kind.when_stripped.format(owners=quoted(names)) for kind, names in freed.items()]
        removed = ", ".join(counted(len(names), kind.noun) for kind, names in freed.items())
        changed = [*stripped, *(name for names in freed.values() for name in names)]
        return Report(f"{f'Removed {removed}. ' * bool(freed)}The model {outcome}.", changed, notes)

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        stripping.strip(context.tree(), journal)
        _thaw_batch_norms(context.tree(), journal)

    @classmethod
    def stream(cls, request: Data, result: Data, stream: Stream) -> None:
        masked = [name for name, tensor in stream.tensors.items() if tensor.has_mask]
        stream.derive(masked, lambda tensor: Remasked(tensor, zero_first=True))
        stream.derive([name for name, tensor in stream.tensors.items() if rounding_of(tensor)], Released)
        stream.constraints.clear()


def finalize(model: nn.Module, *, dry_run: bool = False) -> Report:
    """Strip masks, holds and checkpointing, and merge LoRA, so that the model no longer needs this package."""
    return perform_once(Finalize(), model, dry_run=dry_run)


def _thaw_batch_norms(tree: Tree, journal: Journal) -> list[str]:
    """Turn our FrozenBatchNorm into PyTorch's BatchNorm with frozen parameters."""
    paths = [path for path, layer in tree.layers.items() if isinstance(layer.module, FrozenBatchNorm)]
    for path in paths:
        old = tree.layers[path].module
        assert isinstance(old, FrozenBatchNorm)
        new = nn.SyncBatchNorm if old.dims is None else getattr(nn, f"BatchNorm{old.dims}d")
        norm = new(old.num_features, old.eps, affine=old.affine).requires_grad_(False)
        norm.load_state_dict({key: value.clone() for key, value in old.state_dict().items()}, assign=True)
        put_in_place(tree.layers[path], norm, tree, journal)
    return paths
