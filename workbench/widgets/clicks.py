"""A click, and whether the model that it was made on is still the one that it would act on."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.editing.editor import Editor
from workbench.editing.history import Entry
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import EDITS


@dataclass(frozen=True)
class Click:
    """An action with what was on screen when it was made: the model's revision, the pick and the form.

    `unanswered` has the ids of earlier clicks whose effects were not yet on screen, and `entered` the fields that the
    user has set since the last click.
    """

    action: Sequence[Any]
    revision: int
    id: str = ""
    label: str = ""
    pick: Sequence[str] | None = None
    form: Mapping[str, Any] = field(default_factory=dict)
    entered: Sequence[str] = ()
    unanswered: Sequence[str] = ()


class ClickLog:
    """Tells the changes that clicks made from all others. A click may follow clicks that were still waiting."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.entries: weakref.WeakSet[Entry] = weakref.WeakSet()  # the steps that clicks made
        self.is_steering = False
        self._is_clicking = False
        self._changed = self._restructured = self._renamed = 0  # the latest revision with each kind of change

    def note_change(self, *, restructures: bool) -> None:
        """The editor's revision has moved, by an edit or by hand."""
        if not self._is_clicking:
            self._changed = self.editor.revision
            self._restructured = self._changed if restructures else self._restructured

    def note_edit(self) -> None:
        history = self.editor.history  # it was a step forward or a step back
        steps = [step for entry in history.done[-1:] + history.undone[-1:] for step in entry.steps]
        self.note_change(restructures=any(EDITS[step.edit].changes_structure for step in steps))

    def check(self, click: Click, *, uses_names: bool) -> None:
        # A loop trains, and may prune on a schedule, faster than anyone can look and click.
        if click.revision < (self._restructured if self.is_steering else self._changed):
            raise WorkbenchError("The model changed after you clicked, so nothing was done. Look, and click again.")
        if uses_names and click.revision < self._renamed:
            raise WorkbenchError("An earlier click renumbered layers, so nothing was done. Look, and click again.")

    @contextmanager
    def clicking(self, before: Tree) -> Iterator[None]:
        history, revision = self.editor.history, self.editor.revision
        known = {*history.done, *history.undone}
        self._is_clicking = True
        try:
            with self.editor.without_empty_steps():
                yield
        finally:
            self._is_clicking = False
            self.entries.update(entry for entry in history.done if entry not in known)
            is_changed = revision != self.editor.revision and not self.editor.is_closed
            if is_changed and _takes_names(before, self.editor.context.tree()):
                self._renamed = self.editor.revision


def _takes_names(before: Tree, after: Tree) -> bool:
    """Whether a layer now has the name that another had, as the next block does after a removal."""
    return any(
        path in before.layers and path not in before.places.get(id(layer.module), [path])
        for path, layer in after.layers.items()
    )
