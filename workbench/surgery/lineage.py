"""What a model has been through, kept beyond any one workbench.

A notebook makes a new workbench on an edited model whenever its cell runs again, a script uses `workbench.surgery`,
and work goes on from `restore`. What is saved afterwards must still come back from the original architecture.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol, cast

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.model.structure.rate_plan import RatePlan
from workbench.model.structure.tree import Tree, unwrap
from workbench.surgery.baseline import Baseline


class RecordedStep(Protocol):
    @property
    def edit(self) -> str: ...
    @property
    def request(self) -> dict[str, Any]: ...
    @property
    def result(self) -> dict[str, Any]: ...


class PastStep(NamedTuple):
    """A step without its functions, which may refer to the model and would keep it alive."""

    edit: str
    request: dict[str, Any]
    result: dict[str, Any]


@dataclasses.dataclass
class Lineage:
    """`baseline` is the model as this package first saw it, and `steps` are what it has done to it since.

    Of plain functions and of a restored model, `steps` has only what `restore` repeats. `edits` leaves nothing out.
    """

    baseline: Baseline
    steps: list[PastStep] = dataclasses.field(default_factory=list)
    rates: RatePlan = dataclasses.field(default_factory=RatePlan)  # from `restore`, for the next workbench
    edits: list[PastStep] = dataclasses.field(default_factory=list)
    # For a step that loaded another base model: its request, and the baseline that it left.
    _bases: list[tuple[dict[str, Any], Baseline]] = dataclasses.field(default_factory=list)

    def note_base(self, step: RecordedStep, loaded: Collection[str], tree: Tree) -> None:
        self._bases.append((step.request, self.base().with_loaded(loaded, tree)))

    def base(self) -> Baseline:
        """What an adapter is for: the weights as last loaded, or else as first seen."""
        done = {id(step.request) for step in self.steps}
        return next((base for request, base in reversed(self._bases) if id(request) in done), self.baseline)

    def extend(self, steps: Iterable[RecordedStep]) -> None:
        past = [PastStep(step.edit, step.request, step.result) for step in steps]
        self.steps += past
        self.edits += past
        self.rates = RatePlan()  # its groups may name layers that have now moved

    def retract(self, steps: Iterable[RecordedStep]) -> None:
        """They need not be the last: another workbench may have edited the model since."""
        undone = {id(step.request) for step in steps}
        self.steps = [step for step in self.steps if id(step.request) not in undone]
        self.edits[:] = [step for step in self.edits if id(step.request) not in undone]


_LINEAGES, _EDITS = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def edits_of(model: nn.Module) -> list[PastStep]:
    """The `edits` of its lineage, without the cost of a baseline."""
    return cast(list[PastStep], _EDITS.setdefault(unwrap(model), []))


def lineage_of(model: nn.Module) -> Lineage:
    """The first call takes the baseline, so it must come before any change."""
    if (found := _LINEAGES.get(unwrap(model))) is None:
        found = set_lineage(model, Lineage(Baseline.of(model), edits=edits_of(model)))
    assert isinstance(found, Lineage)
    return found


def set_lineage(model: nn.Module, lineage: Lineage) -> Lineage:
    """For a model that was made from another."""
    _LINEAGES[unwrap(model)], _EDITS[unwrap(model)] = lineage, lineage.edits
    return lineage
