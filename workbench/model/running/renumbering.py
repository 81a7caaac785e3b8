"""The new token ids after a vocabulary was trimmed, and carrying data from one numbering to another."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeGuard, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.structure.tree import unwrap
from workbench.tensors.batches import map_tensors, named_tensors


class LostTokens(WorkbenchError):
    """Data holds a token that the trimmed vocabulary lacks."""


@dataclasses.dataclass(frozen=True, eq=False)
class Renumbering:
    """New id i is the old id `kept[i]`. `inputs` and `whole` name the tensors that hold ids, as `named_tensors` does:
    in the model's inputs, and in a batch as it was given."""

    kept: Tensor
    size: int  # before
    inputs: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    tokenizer: Any = None

    @functools.cached_property
    def new_ids(self) -> Tensor:
        """By old id, with -1 for a token that is gone."""
        places = torch.arange(len(self.kept), device="cpu")
        return self.kept.new_full((self.size,), -1).index_put_((self.kept,), places)

    def ids(self, ids: Tensor, *, back: bool = False) -> Tensor:
        """Values that are no id, such as the label -100, stay."""
        if ids.is_meta:
            return ids
        table, wide = (self.kept if back else self.new_ids).to(ids.device), ids.long()
        is_id = (wide >= 0) & (wide < len(table))
        new = table[wide * is_id].where(is_id, wide)
        if len(lost := wide[is_id & (new < 0)]):
            raise LostTokens(f"Token {int(lost[0])} is not in the trimmed vocabulary. Encode with the new tokenizer.")
        return new.to(ids.dtype)

    def batch(self, batch: Any, *, back: bool = False, whole: bool = False) -> Any:
        return map_ids(functools.partial(self.ids, back=back), batch, self.whole if whole else self.inputs)


Numbering = tuple[Renumbering, ...]  # the trims that are in force, in order


class TrimHistory:
    """An attachment of the context. `origins` has the example that each renumbered one was first given as."""

    def __init__(self) -> None:
        self.numbering: Numbering = ()
        self.origins: WeakKeyDictionary[Example, Example] = WeakKeyDictionary()


@dataclasses.dataclass
class LastTrim:
    """Kept with the model, since a cell that runs again makes a new workbench, and a click leaves no report."""

    tokenizer: Any = None
    tokens: int = 0


_LAST_TRIMS = WeakIdKeyDictionary()


def last_trim(model: nn.Module) -> LastTrim:
    return cast(LastTrim, _LAST_TRIMS.setdefault(unwrap(model), LastTrim()))


def as_given(context: ModelContext) -> Example | None:
    """The example inputs before any renumbering."""
    return context.example and context.attachment(TrimHistory).origins.get(context.example, context.example)


def numbering_of(context: ModelContext) -> Numbering:
    return context.attachment(TrimHistory).numbering


def are_alike(first: Numbering, second: Numbering) -> bool:
    """Whether each token has the same id in both, as after a trim that was undone and made again."""
    return len(first) == len(second) and all(torch.equal(a.kept, b.kept) for a, b in zip(first, second, strict=True))


def is_integral(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )


def id_tensors(batch: Any, names: Collection[str]) -> list[Tensor]:
    return [tensor for name, tensor in named_tensors(batch) if name in names and is_integral(tensor)]


def map_ids(function: Callable[[Tensor], Tensor], batch: Any, names: Collection[str]) -> Any:
    chosen = set(map(id, id_tensors(batch, names)))
    return map_tensors(lambda tensor: function(tensor) if id(tensor) in chosen else tensor, batch)


def route(source: Numbering, target: Numbering) -> Iterator[tuple[Renumbering, bool]]:
    """The steps from one numbering to another, each with whether it is taken backwards."""
    yield from ((step, True) for step in reversed(source) if step not in target)
    yield from ((step, False) for step in target if step not in source)


def restated(batch: Any, source: Numbering, target: Numbering, *, whole: bool = False) -> Any:
    """The same tokens under other ids. Raises `LostTokens` if `target` lacks one."""
    for step, back in route(source, target):
        batch = step.batch(batch, back=back, whole=whole)
    return batch


def shared_columns(width: int, new_width: int, source: Numbering, target: Numbering) -> tuple[Tensor, Tensor] | None:
    """Where the tokens of both numberings are in an output of each. None if trims do not explain the two widths."""
    before = after = torch.arange(width, device="cpu")
    for step, back in route(source, target):
        if len(table := step.kept if back else step.new_ids) == width:
            width, after = step.size if back else len(step.kept), table[after]
            before, after = before[after >= 0], after[after >= 0]
    return (before, after) if width == new_width else None
