"""Keeping a file equal to the recipe, at a cost for each edit that does not grow with the history.

A step is appended behind a line at which readers stop. Once it is on the disk, one write of a few bytes replaces that
line and the old ending. Undo does the same in reverse. So wherever the process dies, the file is a whole recipe.
"""

import itertools
import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from workbench.base.errors import WorkbenchError
from workbench.base.files import atomic_write, writing_errors
from workbench.editing import recipe_text
from workbench.editing.history import Entry
from workbench.editing.recipe import Recipe, Step, is_json, overwrite_rule

_UNFINISHED = recipe_text.UNFINISHED.encode()


class Autosave:
    def __init__(self, path: Path) -> None:
        try:
            overwrite_rule().check(path)
        except WorkbenchError as error:
            raise WorkbenchError(str(error).replace("pass overwrite=True to replace it", "move that file")) from None
        self._path, self._is_json = path, is_json(path)
        self._ending = b"\n  ]\n}\n" if self._is_json else recipe_text.LAST_LINE.encode()
        width = len(self._ending + _UNFINISHED) - 1
        self._joint = (b",".ljust(width) if self._is_json else b"# ".ljust(width, b"-")) + b"\n"
        self._ends: list[tuple[list[Step], int]] = []  # the steps of each entry in the file, and where they end
        self._stamp: tuple[int, ...] | None = None  # of the file as we left it

    def follow(self, done: Sequence[Entry], model_name: str) -> None:
        """Call it after each edit, undo and redo."""
        with writing_errors(self._path):
            is_as_left = self._stamp is not None and self._stamp == self._present_stamp()
            shared = min(len(self._ends), len(done))
            while shared and self._ends[shared - 1][0] is not done[shared - 1].steps:
                shared -= 1
            if not is_as_left or not shared:
                self._rewrite(done, model_name, keep_earlier=not is_as_left)
                self._stamp = self._present_stamp()
                return
            try:
                with self._path.open("r+b", buffering=0) as file:
                    self._cut_to(file, shared)
                    for entry in done[shared:]:
                        self._append(file, entry.steps)
            finally:
                self._stamp = self._present_stamp()

    def _present_stamp(self) -> tuple[int, ...] | None:
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)

    def _rewrite(self, done: Sequence[Entry], model_name: str, *, keep_earlier: bool) -> None:
        first = Recipe(done[0].steps if done else (), model_name)
        text = bytearray((first.to_json() if self._is_json else first.to_yaml()).encode())
        ends = [(entry.steps, len(text) - len(self._ending)) for entry in done[:1]]
        for entry in done[1:]:
            text[ends[-1][1] :] = self._joint + self._text(entry.steps) + self._ending
            ends.append((entry.steps, len(text) - len(self._ending)))
        with atomic_write(self._path, overwrite_rule()) as partial:
            partial.write_bytes(text)
            if keep_earlier and self._path.exists():
                self._keep(self._path.read_bytes())
        self._ends = ends

    def _keep(self, earlier: bytes) -> None:
        """As recipe.1.yaml, recipe.2.yaml and so on. A cell that runs again and again leaves one copy."""
        names = (self._path.with_stem(f"{self._path.stem}.{number}") for number in itertools.count(1))
        taken = list(itertools.takewhile(Path.exists, names))
        if earlier and not (taken and taken[-1].is_file() and taken[-1].read_bytes() == earlier):
            with atomic_write(self._path.with_stem(f"{self._path.stem}.{len(taken) + 1}")) as copy:
                copy.write_bytes(earlier)

    def _text(self, steps: Sequence[Step]) -> bytes:
        data = [step.to_dict() for step in steps]
        if self._is_json:
            return ",\n".join(textwrap.indent(json.dumps(step, indent=2), "    ") for step in data).encode()
        return recipe_text.to_yaml(data).encode()

    def _append(self, file: BinaryIO, steps: list[Step]) -> None:
        end, text = self._ends[-1][1], self._text(steps)
        try:
            _write(file, end + len(self._ending), _UNFINISHED + text + self._ending)
            _write(file, end, self._joint)
        except OSError:
            _write(file, end, self._ending)
            file.truncate(end + len(self._ending))
            raise
        self._ends.append((steps, end + len(self._joint) + len(text)))

    def _cut_to(self, file: BinaryIO, count: int) -> None:
        if count < len(self._ends):
            end = self._ends[count - 1][1]
            _write(file, end, self._ending + _UNFINISHED)
            del self._ends[count:]
            file.truncate(end + len(self._ending))


def _write(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    left = memoryview(data)
    while left:  # an unbuffered write is short when the disk fills
        left = left[file.write(left) :]
    os.fsync(file.fileno())
