"""What a model without some blocks must equal: the whole model, with those blocks returning their input."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import describe_error
from workbench.model.running.context import ModelContext
from workbench.model.running.instance import wrap_forward
from workbench.model.running.nested import tensors_in
from workbench.model.running.observing import observing
from workbench.model.running.quick_products import quick_products
from workbench.model.running.runnable import RunnableModel
from workbench.model.structure.tree import Layer
from workbench.tensors.comparing import relative_error, tolerance

Rewind = Callable[[], AbstractContextManager[None]]


class Bypass:
    """With `rewind`, which puts the blocks back for a while, a reference that is seldom needed waits until it is."""

    def __init__(self, context: ModelContext, blocks: list[Layer], rewind: Rewind | None = None) -> None:
        self.context, self._blocks, self._rewind = context, blocks, rewind
        self.reshaping: list[str] = []  # blocks whose output does not look like their input, and so has no stand-in
        self.ran: set[str] = set()
        self._runnable = runnable = RunnableModel.of(context, context.tree(), "")
        self.outputs = self._run(zeros=False)
        self._with_zeros = None if rewind else self._run_with_zeros()
        self.limit = tolerance({output.dtype for output in self.outputs}, runnable.tensors.values())

    def _run_with_zeros(self) -> list[Tensor]:
        """A loop may add each block to a running sum. Without the block, the sum then gains nothing."""
        listed = all(block.parent and type(block.parent.module) is nn.ModuleList for block in self._blocks)
        if self.reshaping or not listed:
            return self.outputs
        with (self._rewind or nullcontext)(), suppress(Exception):
            return self._run(zeros=True)
        return self.outputs

    def _run(self, *, zeros: bool) -> list[Tensor]:
        runnable = self._runnable
        with quick_products(runnable.model), observing(runnable.instance()):
            for block in self._blocks:
                self._install(block, zeros)
            return tensors_in(runnable.run(), objects=True)

    def _install(self, block: Layer, zeros: bool) -> None:
        assert block.parent is not None
        parent, original = block.parent.module, block.parent.module._modules[block.name]
        assert original is not None
        # A twin for this place alone, since the same module may also run at other places.
        twin = object.__new__(type(original))
        vars(twin).update(vars(original))
        vars(parent)["_modules"] = {**parent._modules, block.name: twin}

        def pass_through(module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.ran.add(block.path)
            given = [torch.zeros_like(tensor) if zeros else tensor.clone() for tensor in tensors_in((args, kwargs))[:1]]
            # It still runs, so that if later blocks rely on anything else that it gives, the check shows it.
            result = forward(*args, **kwargs)
            main = result[0] if type(result) in (tuple, list) and result else result
            if not given or not isinstance(main, Tensor) or main.shape != given[0].shape:
                self.reshaping.append(block.path)
                return result
            return given[0] if main is result else type(result)([given[0], *result[1:]])

        wrap_forward(twin, pass_through)

    def mismatch(self) -> str:
        """How the model, as it is now, differs from the bypassed one. Empty if it does not."""
        runnable = RunnableModel.of(self.context, self.context.tree(), "")
        try:
            with quick_products(runnable.model), observing(runnable.instance()):
                outputs = tensors_in(runnable.run(), objects=True)
        except Exception as error:
            return f"the model then fails ({describe_error(error)})"
        if not (mismatch := self._difference(outputs, self.outputs)):
            return ""
        if self._with_zeros is None:
            self._with_zeros = self._run_with_zeros()
        return mismatch if self._difference(outputs, self._with_zeros) else ""

    def _difference(self, outputs: list[Tensor], reference: list[Tensor]) -> str:
        if reference and not outputs:
            return "the model would return no tensor"
        pairs = list(zip(outputs, reference, strict=False))
        # Beside its main output, a model may return something for each block: a list of states, or a stack of them.
        if len(outputs) != len(reference):
            pairs = pairs[:1]
        elif not self.reshaping:
            pairs = pairs[:1] + [(actual, wanted) for actual, wanted in pairs[1:] if actual.shape == wanted.shape]
        for actual, wanted in pairs:
            if actual.shape != wanted.shape:
                return f"the model's output would change its shape from {tuple(wanted.shape)} to {tuple(actual.shape)}"
        if not self.reshaping and any(relative_error(actual, wanted) > self.limit for actual, wanted in pairs):
            return "other layers rely on its position, or on something that it computes besides its main output"
        return ""
