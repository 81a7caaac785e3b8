"""`Workbench` methods that freeze, replace and prune. Each returns a report, and takes `dry_run=True`."""

from typing import Any

from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.finalizing import Finalize
from workbench.surgery.freezing import Freeze, Unfreeze
from workbench.surgery.pruning.edit import Prune
from workbench.surgery.pruning.mask_edits import AdoptMasks, ReleaseMasks
from workbench.surgery.replacing.edit import Maker, Replace
from workbench.surgery.replacing.head import ReplaceHead
from workbench.surgery.report import Report


class EditMethods(Facade):
    def freeze(self, target: Target | None = None, *, statistics: bool = True, dry_run: bool = False) -> Report:
        """Stop the target, or the whole model, from training.

        Its norms keep to their running statistics, even after `model.train()`. With `statistics=False` those move.
        """
        return self._editor.apply(Freeze(target, statistics), dry_run=dry_run)

    def unfreeze(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Let the target's parameters train and its running statistics move."""
        return self._editor.apply(Unfreeze(target), dry_run=dry_run)

    def replace(
        self, target: Target, replacement: Maker, *, seed: int | None = None, dry_run: bool = False, **options: Any
    ) -> Report:
        """Replace the outermost layers of the target. New layers take the dtype, device and mode of the old.

        `replacement` is a module (copied for each further place), a class, a factory `fn(old)`, the name of a
        registered replacement, or a dict from path to any of those. `options` go to the class, factory or name.
        """
        return self._editor.apply(Replace(target, replacement, options, seed), dry_run=dry_run)

    def replace_head(
        self, num_classes: int, *, target: Target | None = None, seed: int | None = None, dry_run: bool = False
    ) -> Report:
        """Give the model the trainable head that a fresh one with this many classes has. `target` names its layers.

        That covers auxiliary heads, a detector's anchors, no-object class and prior bias, and the counts in the
        config. A language model's classes are its tokens, so its embedding is resized too.
        """
        return self._editor.apply(ReplaceHead(num_classes, target, seed), dry_run=dry_run)

    def prune(
        self,
        target: Target | None = None,
        amount: float | None = None,
        *,
        method: str = "magnitude",
        scope: str = "layer",
        pattern: str | tuple[int, int] | None = None,
        seed: int | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Prune the target's weight matrices to the sparsity `amount`. A mask keeps the zeros in training.

        `method` is "magnitude" or "random", or after `calibrate` "wanda", "sparsegpt", "best", "taylor" or "fisher".
        `scope` is "layer" for that sparsity in each tensor, or "global" for one ranking of them all. `pattern` is "2:4"
        to keep 2 of every 4 inputs, or "4x4" for blocks.
        """
        return self._editor.apply(Prune(target, amount, method, scope, pattern, seed), dry_run=dry_run)

    def adopt_masks(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Mask the zeros that the target's weights already have, so that they stay zero in training."""
        return self._editor.apply(AdoptMasks(target), dry_run=dry_run)

    def release_masks(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Let the target's pruned weights train again, from zero."""
        return self._editor.apply(ReleaseMasks(target), dry_run=dry_run)

    def finalize(self, *, dry_run: bool = False) -> Report:
        """Strip masks, holds and checkpointing, and merge LoRA, so that the model no longer needs this package."""
        return self._editor.apply(Finalize(), dry_run=dry_run)
