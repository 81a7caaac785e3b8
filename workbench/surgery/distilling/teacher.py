"""The teacher: the unedited model as the history gives it back, or a model of the user's."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal, wrapping
from workbench.model.journal.changes import Change, Write, Zero
from workbench.model.running.context import ModelContext
from workbench.model.running.renumbering import Numbering, id_tensors, numbering_of, route, shared_columns
from workbench.model.running.snapshot import Snapshot
from workbench.model.structure.kinds import is_embedding
from workbench.model.structure.tree import Tree, unwrap
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded


class DistillationTeacher(NamedTuple):
    snapshot: Snapshot
    tree: Tree  # as it was when the snapshot was taken
    name: str
    numbering: Numbering  # the trims of the vocabulary that its token ids have been through

    def inputs(self, inputs: Any, ours: Numbering) -> Any:
        """The same tokens under its own ids."""
        for step, back in route(ours, self.numbering):
            if not id_tensors(inputs, step.inputs):
                raise WorkbenchError(
                    f"The vocabulary was trimmed, so {self.name} reads other token ids, and it is not known where a "
                    "batch holds those. Distill before trimming, or trim with example inputs of the batches' form."
                )
            inputs = step.batch(inputs, back=back)
        return inputs

    def kept_columns(self, rows: Tensor, width: int, ours: Numbering) -> Tensor:
        """Of its scores over tokens, those of the tokens that the model still has, in the model's order."""
        if rows.shape[1] == width or (shared := shared_columns(rows.shape[1], width, self.numbering, ours)) is None:
            return rows
        return rows[:, shared[0][shared[1].argsort()].to(rows.device)]


class EarlierEdits:
    """An editor sets `rewound`, which takes back all its edits for the length of a block, and gives their changes."""

    rewound: "weakref.WeakMethod[Callable[[Journal], AbstractContextManager[Sequence[Change]]]] | None" = None


def given_teacher(context: ModelContext, teacher: nn.Module) -> DistillationTeacher:
    """It is taken to read the token ids from before a trim of the vocabulary if it has a table of that size."""
    tree = Tree(teacher)
    if name := next((n for n, each in tree.parameters.items() if is_sharded(each) or not has_values(each)), None):
        raise WorkbenchError(f"The teacher cannot be run: {name!r} is sharded, lazy or on the meta device.")
    sizes = {len(each) for name, each in tree.parameters.items() if is_embedding(tree.tensors[name].module)}
    trims = numbering_of(context)
    own = next((trims[:number] for number, trim in enumerate(trims) if trim.size in sizes), trims)
    return DistillationTeacher(Snapshot(teacher), tree, "the teacher", own)


def unedited_teacher(context: ModelContext, journal: Journal) -> DistillationTeacher:
    reference, changes = context.attachment(EarlierEdits).rewound, list[Change]()
    if reference is not None and (rewound := reference()) is not None:
        try:
            with rewound(journal) as taken_back:
                if changes := list(taken_back):
                    return _as_it_is(context, changes, "the unedited model")
        finally:
            wrapping.follow(context.model, changes)  # a tensor that was resized has lost DDP's hooks
    raise WorkbenchError(
        "There is no teacher: this workbench has no edit to take back. Edit the model first, or pass the original as "
        "teacher=."
    )


def uncut_teacher(context: ModelContext, journal: Journal, start: int) -> DistillationTeacher:
    """The model as it was before the journal's changes from `start` on."""
    with journal.as_before(start):
        return _as_it_is(context, journal.changes[start:], "the uncut model")


def _as_it_is(context: ModelContext, taken_back: Sequence[Change], name: str) -> DistillationTeacher:
    """It shares its weights with the model and the history. Only those that a change overwrites are copied."""
    snapshot, tree = Snapshot(context.model), Tree(unwrap(context.model))
    for identity in {id(tensor) for tensor in _overwritten(taken_back)}:
        if own := tree.aliases.get(identity):
            snapshot.unshare(own[0].tensor)
    return DistillationTeacher(snapshot, tree, name, numbering_of(context))


def _overwritten(changes: Sequence[Change]) -> Iterator[object]:
    for change in changes:
        if isinstance(change, Write | Zero):
            with suppress(WorkbenchError):  # a buffer that an edit added
                yield change.tensor
