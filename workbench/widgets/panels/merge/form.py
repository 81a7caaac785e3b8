"""The Merge tool's sources and options."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.interrupts import interrupt_safe, uninterrupted
from workbench.checkpoints.ordering import depth_guess
from workbench.checkpoints.peft.reading import is_adapter
from workbench.checkpoints.reader import Source, read_checkpoint
from workbench.surgery.merging.settings import DENSITIES, METHODS, NEEDS_BASE
from workbench.surgery.repair.norms import keeps_statistics
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.panel import Panel, action

ITSELF = "wb.model"
_MOST_SOURCES = 100
_NAMES = {
    "slerp": "SLERP",
    "task_arithmetic": "task arithmetic",
    "ties": "TIES",
    "dare": "DARE",
    "dare_ties": "DARE + TIES",
}


def letter(number: int) -> str:
    """A source's short name: A to Z, and then A2 and so on."""
    return chr(ord("A") + number % 26) + (str(number // 26 + 1) if number >= 26 else "")


class _Merged(NamedTuple):
    entry: object  # its step in the history
    changed: set[str]
    since: Measured[None]


class MergeForm(Panel):
    """`sources` and `base` are addresses, or "wb.model". `weights` are by source, and 1 if they are not given."""

    typed = traitlets.CUnicode("").tag(sync=True)
    sources = traitlets.List(traitlets.CUnicode()).tag(sync=True)
    weights = traitlets.Dict().tag(sync=True)
    base = traitlets.CUnicode("").tag(sync=True)
    method = traitlets.Unicode("linear").tag(sync=True)
    density = traitlets.Float(None, allow_none=True).tag(sync=True)
    scale = traitlets.Float(1.0).tag(sync=True)
    reestimate_norms = traitlets.Bool(False).tag(sync=True)

    _files: Sequence[Path] = ()  # of the sources and the base, when they were last opened
    _merged: Sequence[_Merged] = ()  # by this tool

    def _draw_sources(self) -> Iterator[Block | None]:
        yield blocks.row(
            blocks.entry("typed", "Source", placeholder="file, folder, glob or hf://org/name"),
            blocks.button("Add", "add", primary=not self.sources),
            blocks.button("Add this model", "add_itself", disabled=ITSELF in self.sources),
        )
        if not self.sources:
            yield blocks.text(
                "Add checkpoints or peft adapters of this architecture. The model gets their merge.", "muted"
            )
            return
        rows = [
            [
                letter(number),
                name,
                blocks.editable(self.weights.get(name, 1.0), f"Weight of {letter(number)}", "weigh", name),
                blocks.button("Remove", "forget", name),
            ]
            for number, name in enumerate(self.sources)
        ]
        yield blocks.table(["", "Source", "Weight", ""], rows, label="What to merge", left=2)
        yield blocks.row(blocks.entry("base", "Base", placeholder="this model"))
        yield self._method_form()
        yield self._merge_button(primary=True)

    def _merge_button(self, *, primary: bool) -> Block:
        return blocks.button("Merge picked" if self.target else "Merge", "merge", primary=primary)

    def _legend(self, numbers: Iterable[int]) -> Block:
        return blocks.text(" · ".join(f"{letter(n)}:\N{NO-BREAK SPACE}{self.sources[n]}" for n in numbers), "muted")

    def _method_form(self) -> Block:
        density = blocks.number("density", "Density", optional=True, placeholder=f"{DENSITIES.get(self.method, 1):g}")
        return blocks.row(
            blocks.choice("method", "Method", {name: _NAMES.get(name, name) for name in METHODS}),
            density if self.method in DENSITIES else None,
            blocks.number("scale", "Scale") if self.method in NEEDS_BASE else None,
            blocks.checkbox("reestimate_norms", "Re-estimate BatchNorm") if self._has_norms else None,
        )

    @property
    def _has_norms(self) -> bool:
        return any(map(keeps_statistics, self.selection.modules.values()))

    @property
    def _base_name(self) -> str:
        return _unquoted(self.base) or ITSELF

    def _source(self, name: str) -> Source:
        return self.wb.model if name == ITSELF else name

    def _open(self) -> bool:
        """Notes the files, and returns whether any source is an adapter. It may download, so it is for actions."""
        readers = [read_checkpoint(name) for name in (*self.sources, self._base_name) if name != ITSELF]
        self._files = [file for reader in readers for file in reader.files]
        return any(map(is_adapter, readers))

    def _file_stamps(self) -> object:
        """Another value once one has been saved over."""
        stats = (file.stat() if file.exists() else None for file in self._files)
        return [stat and (stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _options(self, method: str) -> dict[str, Any]:
        """The arguments of `wb.merge` that the form shows for this method, but the sources and their weights."""
        options: dict[str, Any] = {
            "method": method,
            "target": self.target,
            "reestimate_norms": self.reestimate_norms and self._has_norms,
        }
        options |= {"base": self._checked_base()} if self._open() or method in NEEDS_BASE else {}
        options |= {"scale": self.scale} if method in NEEDS_BASE else {}
        return options | ({"density": self.density} if method in DENSITIES else {})

    def _checked_base(self) -> Source:
        """An empty field stands for the model only while that still has the weights that the sources started from."""
        picked = self.selection.parameters.keys()
        if not _unquoted(self.base) and any(not picked.isdisjoint(each.changed) for each in self._merges_in_force()):
            raise WorkbenchError(
                "The model holds a merge, so it is no longer the base of these sources. Undo that merge, or name the "
                f"base under Sources. To build on the merge, name {ITSELF}."
            )
        return self._source(self._base_name)

    def _merges_in_force(self) -> list[_Merged]:
        return [each for each in self._merged if each.entry in self.live.editor.history.done]

    def _merge(self, names: Iterable[str], method: str, weights: list[float] | None = None) -> Report:
        report = self.wb.merge(list(map(self._source, names)), weights=weights, **self._options(method))
        made = _Merged(self.live.editor.history.done[-1], set(report.changed), Measured(self, None, "Merge"))
        self._merged = [*self._merges_in_force(), made]
        return report

    @property
    def _can_replace(self) -> bool:
        """Whether the last step is this tool's merge of the same pick, and nothing has changed since."""
        last = self.live.editor.history.done[-1:]
        return any(each.entry in last and not each.since.problem for each in self._merged)

    @contextmanager
    def _replacing(self, replaces: bool) -> Iterator[None]:
        """The block starts from the model before the last merge, which comes back if the block fails."""
        if replaces:
            self._merges_in_force()[-1].since.current()  # the model may have trained since it was drawn
        with interrupt_safe():
            if replaces:
                self.wb.undo()
            try:
                yield
            except BaseException:
                with uninterrupted():
                    if replaces and self.wb.can_redo:
                        self.wb.redo()
                raise

    @action
    def add(self) -> None:
        if not (typed := _unquoted(self.typed)):
            raise WorkbenchError("Type the path or the address of a checkpoint first.")
        is_glob = "://" not in typed and glob.has_magic(typed) and not os.path.exists(typed)
        names = sorted(glob.glob(os.path.expanduser(typed)), key=depth_guess) if is_glob else [typed]
        if not names:
            raise WorkbenchError(f"No file matches {typed!r}.")
        if not (new := [name for name in names if name not in self.sources]):
            raise WorkbenchError(f"{typed!r} is in the list already. To count it more, raise its weight.")
        if len(self.sources) + len(new) > _MOST_SOURCES:
            raise WorkbenchError(f"That makes {len(self.sources) + len(new):,} sources. The most is {_MOST_SOURCES}.")
        for name in new:
            read_checkpoint(self._source(name))
        self.sources, self.typed = [*self.sources, *new], ""

    @action
    def add_itself(self) -> None:
        self.sources = list(dict.fromkeys([*self.sources, ITSELF]))

    @action
    def forget(self, name: str) -> None:
        self.sources = [each for each in self.sources if each != name]
        self.weights = {each: weight for each, weight in self.weights.items() if each != name}

    @action
    def weigh(self, name: str, weight: float) -> None:
        self.weights = self.weights | {name: weight}

    @action
    def merge(self) -> Report:
        weights = [self.weights.get(name, 1) for name in self.sources]
        is_base = not _unquoted(self.base) and (self._open() or self.method in NEEDS_BASE)
        # Another method or weight is another try, which must not take the last one's result for an input.
        with self._replacing(replaces := (is_base or ITSELF in self.sources) and self._can_replace):
            report = self._merge(self.sources, self.method, None if set(weights) == {1} else weights)
        report.summary += " It takes the place of the merge before." * replaces
        return report


def _unquoted(text: str) -> str:
    return text.strip().strip("'\"")  # a copied path often comes in quotes
