"""The optimizers that follow a model, each with its scheduler and its own parameters."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.model.journal.changes import Change
from workbench.model.running.context import ModelContext
from workbench.training.optimizer_follower import OptimizerFollower
from workbench.training.optimizers import as_list, require_disjoint, unwrapped
from workbench.training.ownership import Ownership


class AttachedOptimizers:
    """Iterate it for an `OptimizerFollower` of each. It is false when none is attached."""

    def __init__(self, followers: Sequence[OptimizerFollower] = ()) -> None:
        self._followers = tuple(followers)
        is_split = len(followers) > 1 or any(each.targets for each in followers)
        self._ownership = Ownership(self._followers) if is_split else None
        self._schedulers: dict[OptimizerFollower, Any] = {}

    def __iter__(self) -> Iterator[OptimizerFollower]:
        return iter(self._followers)

    def __len__(self) -> int:
        return len(self._followers)

    def replaced_by(self, optimizers: Any, schedulers: Any, context: ModelContext) -> "AttachedOptimizers":
        """What is attached after `attach`. Nothing changes until its `adopt`, so this may refuse."""
        # Accelerate wraps both.
        schedulers = [getattr(each, "scheduler", each) for each in as_list(schedulers) if each is not None]
        scheduled = [unwrapped(getattr(each, "optimizer", each)) for each in schedulers]
        known = {id(each.optimizer): each for each in self}
        if optimizers is not None:
            given = [unwrapped(each) for each in as_list(optimizers)]
            if not given:
                raise WorkbenchError("The list of optimizers is empty. To stop following, use detach().")
        elif all(id(each) in known for each in scheduled):
            given = [each.optimizer for each in self]
        else:
            given = scheduled
        followers = [known.get(id(each)) or OptimizerFollower(each, context) for each in given]
        if not set(map(id, scheduled)) <= set(map(id, given)):
            raise WorkbenchError("The scheduler belongs to another optimizer. Build it on the one that you attach.")
        if len(set(map(id, scheduled))) < len(scheduled):
            raise WorkbenchError("Two schedulers are for one optimizer. Join them in a ChainedScheduler.")
        require_disjoint(given, context.tree())
        result = self if set(followers) == set(self) else AttachedOptimizers(followers)
        result._schedulers = {
            followers[given.index(optimizer)]: each for optimizer, each in zip(scheduled, schedulers, strict=True)
        }
        return result

    def adopt(self) -> None:
        counts, seen = Counter(type(each.optimizer).__name__ for each in self), Counter[str]()
        for follower in self:
            follower.scheduler = self._schedulers.pop(follower, follower.scheduler)
            seen[name := type(follower.optimizer).__name__] += 1
            follower.label = name if counts[name] == 1 else f"{name} {seen[name]}"

    def follow(self, context: ModelContext, changes: Sequence[Change]) -> None:
        if self._ownership is not None:
            self._ownership.update(context, context.tree())
        for follower in self:
            follower.follow(context, changes, None if self._ownership is None else self._ownership.of)

    def holders(self) -> dict[int, OptimizerFollower]:
        """The optimizer that steps each parameter, by the parameter's id."""
        return {id(parameter): follower for follower in self for parameter in follower.parameters()}
