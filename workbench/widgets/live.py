"""Keeps all the widgets of one workbench in step with its model."""

import time
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from workbench.base.pacing import Pacer
from workbench.facade.screen_state import ScreenEvent, ScreenState
from workbench.model.running.context import structure_signature
from workbench.model.structure.selection import Selection
from workbench.model.structure.tree import Tree
from workbench.tensors.checksum import checksums
from workbench.tensors.chunks import element_count
from workbench.views.channel_map import coupled_layers
from workbench.views.collection import without_collection
from workbench.views.outline import Outline
from workbench.widgets.clicks import ClickLog
from workbench.widgets.kernel import kernel

_DRAWING_SHARE = 0.05  # of the time, while a cell runs
_READ_AT_ONCE = 1 << 25  # values, which take a few milliseconds


class _Fingerprint(NamedTuple):
    structure: int
    settings: int  # frozen flags and rates
    checksums: Sequence[Hashable]


class Observer(Protocol):
    """What `Live` asks of a widget."""

    drawing_order: ClassVar[int]
    watched: bool

    def on_change(self, *, selection_only: bool = False) -> None: ...
    def on_highlight(self, names: Sequence[str]) -> None: ...
    def on_tab_asked(self, title: str) -> None: ...
    def show_busy(self, busy: bool) -> None: ...
    def retire(self, reason: str) -> None: ...


class Live:
    """The screen state's listener for widgets. It holds the one outline that they all draw from."""

    def __init__(self, screen: ScreenState) -> None:
        self.screen, self.editor = screen, screen.editor
        self.id = uuid.uuid4().hex
        self.clicks = ClickLog(self.editor)
        self.components: list[Observer] = []
        self.highlighted: list[str] = []
        self._outline: tuple[int, Outline] | None = None
        self._selection: Selection | None = None
        self._seen: tuple[int, _Fingerprint] | None = None
        self._stale = self._held = self._paused = False
        self._drawings = Pacer(_DRAWING_SHARE)
        screen.listeners.append(self)
        kernel().watchers.add(self)

    @staticmethod
    def of(screen: ScreenState) -> "Live":
        return next((each for each in screen.listeners if isinstance(each, Live)), None) or Live(screen)

    @property
    def outline(self) -> Outline:
        if self._outline is None or self._outline[0] != self.editor.revision:
            self._outline, self._selection = (self.editor.revision, Outline(self.editor)), None
        return self._outline[1]

    @property
    def selection(self) -> Selection:
        """What is picked, or the whole model if nothing is."""
        tree = self.outline.tree
        if self._selection is None:
            self._selection = self.screen.selection(tree) or self.editor.context.resolver(tree).select()
        return self._selection

    @property
    def is_looping(self) -> bool:
        """Whether a cell is running the watched training loop."""
        run = self.screen.watching
        return kernel().busy and run.is_looping and run.watcher is not None and run.watcher.is_running

    def add(self, component: Observer) -> None:
        if not self._held:
            self._forget_if_unwatched()
        self.components.append(component)

    @contextmanager
    def one_outline(self) -> Iterator[None]:
        """Components that are made in this block share the first one's look at the model."""
        self._forget_if_unwatched()
        self._held = True
        try:
            yield
        finally:
            self._held = False

    @contextmanager
    def one_drawing(self) -> Iterator[None]:
        """The changes in this block are drawn once, at its end."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused
            self.draw_changes()

    @contextmanager
    def clicking(self) -> Iterator[None]:
        """Changes in this block are a click's. They wait for `draw_changes`, where an interrupt is not held back."""
        self._paused = True
        try:
            with self.clicks.clicking(self.outline.tree):
                yield
        finally:
            self._paused = False

    def draw_changes(self) -> None:
        if self._stale and not self._paused:
            self._draw()

    @property
    def _is_watched(self) -> bool:
        return any(component.watched for component in self.components)

    def _forget_if_unwatched(self) -> None:
        if not self._is_watched:
            self._outline = None  # nobody was looking, so changes by hand went unnoticed

    def remove(self, component: Observer) -> None:
        if component in self.components:
            self.components.remove(component)
        if not self.components:
            self._outline = self._selection = None

    def highlight(self, names: Sequence[str]) -> None:
        self.highlighted = list(names)
        for component in self.components:
            component.on_highlight(self.highlighted)

    def highlight_coupled(self, *, may_trace: bool = False) -> None:
        """Point out what shares channels with the pick, as far as that is known."""
        is_picked = bool(self.screen.selected_roots)
        self.highlight(coupled_layers(self.outline, self.selection, may_trace=may_trace) if is_picked else [])

    def __call__(self, event: ScreenEvent) -> None:
        if event == "closed":
            for component in list(self.components):
                component.retire("This workbench is closed.")
        elif event == "selection":
            self._selection = None
            self._draw(selection_only=True)
        elif event == "model":
            self.clicks.note_edit()
            self._stale = True
            if self._has_time():
                self._draw()
        elif event == "tab":
            for component in list(self.components):
                component.on_tab_asked(self.screen.tab)
        elif event == "loop":
            for component in list(self.components):
                component.show_busy(kernel().busy)
                component.on_change()
        elif event == "poll":
            kernel().drain()
        elif event == "steer":
            self.clicks.is_steering = True
            try:
                kernel().drain(edits=True)
            finally:
                self.clicks.is_steering = False
        elif event == "refresh":
            kernel().drain()
            if self._has_time():
                self._catch_up()

    def cell_started(self) -> None:
        self._drawings.wake()
        for component in self.components:
            component.show_busy(True)

    @without_collection()
    def cell_ended(self) -> None:
        if not self.editor.is_closed:
            self.screen.watching.cell_ended()
            if not (self._only_values_are_unknown() and kernel().when_idle(self._compare_values())):
                self._catch_up()
        for component in self.components:
            component.show_busy(False)

    def _only_values_are_unknown(self) -> bool:
        """And they are too many to keep the next cell waiting for. A waiting click has to know now."""
        if self._seen is None or self._stale or not self._is_watched or self.editor.in_transaction:
            return False
        revision, seen = self._seen
        if revision != self.editor.revision or kernel().has_edits() or self.outline.parameters[0] <= _READ_AT_ONCE:
            return False
        return self._fingerprint(self.editor.context.tree(), values=False) == seen._replace(checksums=())

    def _compare_values(self) -> Iterator[None]:
        """Read every tensor, with a pause after every few, and redraw if one has changed."""
        seen, read = self._seen, 0
        if self.editor.is_closed or seen is None:
            return
        for tensor, known in zip(_tensors(self.editor.context.tree()), seen[1].checksums, strict=False):
            if self.editor.is_closed or self._seen is not seen:
                return
            if checksums([tensor]) != [known]:
                return self._catch_up()
            if (read := read + element_count(tensor)) >= _READ_AT_ONCE:
                read = 0
                yield

    def _has_time(self) -> bool:
        return not self._paused and (not kernel().busy or self._drawings.is_due)

    def _catch_up(self) -> None:
        """Redraw if training, or the user's own code, has changed the model."""
        if not self._is_watched or self.editor.in_transaction:
            return
        start = time.perf_counter()
        seen, fingerprint = self._seen, self._fingerprint(self.editor.context.tree())
        if seen != (self.editor.revision, fingerprint):
            self.editor.revision += 1
            self.clicks.note_change(restructures=seen is not None and seen[1].structure != fingerprint.structure)
            self._stale = True
        if self._stale:
            self._draw(fingerprint=fingerprint)
        self._drawings.spent(time.perf_counter() - start)

    def note_state(self) -> None:
        """Remember the model as it is on screen, so that a cell that leaves it alone makes no click out of date."""
        if self._seen is None or self._seen[0] != self.editor.revision:
            self._seen = self.editor.revision, self._fingerprint(self.outline.tree)

    @without_collection()
    def _draw(self, *, selection_only: bool = False, fingerprint: _Fingerprint | None = None) -> None:
        start, self._stale = time.perf_counter(), self._stale and selection_only
        if fingerprint is not None:
            self._seen = self.editor.revision, fingerprint
        # The tree goes first: it is quick, and the others may wait for statistics.
        for component in sorted(self.components, key=lambda each: each.drawing_order):
            component.on_change(selection_only=selection_only)
        if self._is_watched:
            self.note_state()
        if fingerprint is None and not selection_only:
            self._drawings.spent(time.perf_counter() - start)

    def _fingerprint(self, tree: Tree, *, values: bool = True) -> _Fingerprint:
        tensors = _tensors(tree)
        groups = [group for each in self.editor.optimizers for group in each.optimizer.param_groups]
        rates = tuple(float(group.get("lr") or 0) for group in groups)
        flags = tuple(tensor.requires_grad for tensor in tensors)
        return _Fingerprint(hash(structure_signature(tree)), hash((flags, rates)), checksums(tensors) if values else ())


def _tensors(tree: Tree) -> list[Tensor]:
    return [slots[0].tensor for slots in tree.aliases.values()]
