"""The changes of structure that a model has been through, kept beyond any one workbench.

A notebook makes a new workbench on an edited model whenever its cell runs again, and so does work that goes on from
`restore`. What that workbench saves must still come back from the original architecture.
"""

from collections.abc import Iterable

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.editing.recipe import Step
from workbench.surgery.edit import EDITS, Edit
from workbench.surgery.tree import unwrap

_STEPS = WeakIdKeyDictionary()


def steps_behind(model: nn.Module) -> tuple[Step, ...]:
    return tuple(_STEPS.get(unwrap(model), ()))


def remember(model: nn.Module, steps: Iterable[Step]) -> None:
    """The steps are kept without their functions, which may refer to the model and would keep it alive."""
    replayed = (step for step in steps if EDITS[step.edit].replay.__func__ is not Edit.replay.__func__)  # type: ignore[attr-defined]
    _STEPS[unwrap(model)] = tuple(Step(step.edit, step.request, step.result) for step in replayed)
