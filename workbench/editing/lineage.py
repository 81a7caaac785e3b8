"""The changes of structure that a model has been through, kept beyond any one workbench.

A notebook makes a new workbench on an edited model whenever its cell runs again, and so does work that goes on from
`restore`. What that workbench saves must still come back from the original architecture.
"""

from collections.abc import Iterable

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.editing.recipe import Step
from workbench.model.structure.tree import unwrap
from workbench.surgery.edit import EDITS, Edit

_STEPS = WeakIdKeyDictionary()


def steps_behind(model: nn.Module) -> tuple[Step, ...]:
    return tuple(_STEPS.get(unwrap(model), ()))


def remember(model: nn.Module, steps: Iterable[Step]) -> None:
    """These are all the steps that the model has been through."""
    _STEPS[unwrap(model)] = []
    extend(model, steps)


def extend(model: nn.Module, steps: Iterable[Step]) -> None:
    """The steps are kept without their functions, which may refer to the model and would keep it alive."""
    replayed = (step for step in steps if EDITS[step.edit].replay.__func__ is not Edit.replay.__func__)  # type: ignore[attr-defined]
    _STEPS.setdefault(unwrap(model), []).extend(Step(step.edit, step.request, step.result) for step in replayed)


def retract(model: nn.Module, steps: Iterable[Step]) -> None:
    """They need not be the last: another workbench may have edited the model since."""
    undone = {id(step.request) for step in steps}
    _STEPS[unwrap(model)] = [step for step in steps_behind(model) if id(step.request) not in undone]
