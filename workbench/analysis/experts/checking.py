"""Compares a model that has lost experts with the full model in which those experts are barred from routing.

The full model runs with all its tensors and sizes, so it cannot share a mistake of the cut.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from workbench.analysis.experts.finding import Mixture
from workbench.analysis.experts.routing import RouterWatcher
from workbench.base.errors import describe_error
from workbench.model.running.context import ModelContext
from workbench.model.running.example import output_tensors
from workbench.model.running.instance import wrap_forward
from workbench.model.running.observing import observing
from workbench.model.running.runnable import RunnableModel
from workbench.tensors.comparing import relative_error, tolerance
from workbench.tensors.dispatch import Intercept

OnOutput = Callable[[str, list[Tensor]], None]
_WHOLE = "the model's output"


class BarredReference:
    """Make it before the cut. `error` is the largest that the last comparison found."""

    def __init__(self, removal: Mapping[Mixture, Sequence[int]], context: ModelContext) -> None:
        self._mixtures, self._context, self.error = list(removal), context, 0.0
        self._expected: dict[str, list[list[Tensor]]] = defaultdict(list)
        self._run(removal, lambda name, tensors: self._expected[name].append([each.clone() for each in tensors]))

    def _run(self, barred: Mapping[Mixture, Sequence[int]], on_output: OnOutput) -> None:
        names = {mixture.block.module: f"the output of {mixture.name!r}" for mixture in self._mixtures}

        def watched(module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            output = forward(*args, **kwargs)
            on_output(names[module], _values(output))
            return output

        context = self._context
        with observing(RunnableModel.of(context, context.tree(), "Checking").instance()):
            for module in names:
                wrap_forward(module, watched)
            with Intercept(RouterWatcher(self._mixtures, barred, exact=True)):
                output = context.require_example("Checking").call(context.tree().root.module)
            on_output(_WHOLE, _values(output))

    def mismatch(self) -> str:
        """How the model, as it is now, differs. Empty if it does not."""
        waiting, problems = {name: list(calls) for name, calls in self._expected.items()}, []
        self.error = 0.0

        def compare(name: str, tensors: list[Tensor]) -> None:
            for position, (actual, expected) in enumerate(zip(tensors, waiting[name].pop(0), strict=True)):
                if position and actual.shape != expected.shape:
                    continue  # a router's logits
                error = relative_error(actual, expected)
                self.error = max(self.error, error)
                if error > tolerance([actual.dtype], [actual]):
                    problems.append(f"{name} differs (relative error {error:.0e})")
                elif name != _WHOLE and 0 not in actual.stride():
                    actual.copy_(expected)  # or rounding could tip a later router's choice

        try:
            self._run({}, compare)
        except Exception as error:
            problems.append(f"the model fails ({describe_error(error)})")
        problems += [f"{name} is not computed" for name, calls in waiting.items() if calls]
        return next(iter(problems), "")


def _values(output: Any) -> list[Tensor]:
    """Not the indices of experts, which are renumbered, nor losses: a load-balancing loss counts the experts."""
    return [tensor for tensor in output_tensors(output) if tensor.ndim and tensor.is_floating_point()]
