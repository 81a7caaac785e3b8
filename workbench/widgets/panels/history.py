"""The History tab."""

from collections.abc import Iterator

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.files import NotOurs, as_path
from workbench.base.formatting import counted
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action
from workbench.widgets.steering import steered_table


class HistoryPanel(Panel):
    """The steps so far, to go back to; the code that repeats them; and a check. `path` is where the recipe goes."""

    title = "History"
    position = 90
    previewed = ("path",)
    follows_selection = False
    path = traitlets.Unicode("recipe.yaml").tag(sync=True)

    _saved_to = _asked_about = ""

    def draw(self) -> Iterator[Block | None]:
        done, undone = self.live.editor.history_lines()
        rows = [
            [
                str(number),
                blocks.text(line, "muted" if number > len(done) else ""),
                "now" if number == len(done) else blocks.button("Go here", "go_to", number, hint=f"Step {number}"),
            ]
            for number, line in enumerate(["The model as it came", *done, *undone])
            if abs(number - len(done)) <= MOST_ROWS
        ]
        now = min(len(done), MOST_ROWS)
        yield blocks.table(["", "Step", ""], rows, label=counted(len(done), "step"), left=2, current=now)
        yield steered_table(self.live.screen.watching.watcher)
        yield blocks.row(
            blocks.entry("path", "Recipe"),
            blocks.button("Save", "save_recipe"),
            blocks.button("Apply", "apply_recipe", hint="Repeat the steps of that file on this model"),
            blocks.button("Check the model", "check", hint="Look for silent faults"),
        )
        yield blocks.code(self.wb.code().strip())

    @action
    def go_to(self, number: int, force: bool = False) -> None:
        history = self.live.editor.history
        with self.live.one_drawing():
            while len(history.done) != number:
                (self.wb.undo if len(history.done) > number else self.wb.redo)(force=force)

    @action
    def save_recipe(self) -> str:
        agreed, self._asked_about = self._asked_about == self.path, ""
        if not agreed and self.path != self._saved_to and as_path(self.path).is_file():
            self._asked_about = self.path
            raise WorkbenchError(f"'{self.path}' exists. Click Save again to overwrite it.")
        try:
            self.wb.recipe.save(self.path, overwrite=agreed)
        except NotOurs:  # something else has taken the place of what was saved here
            self._saved_to = ""
            return self.save_recipe()
        self._saved_to = self.path
        return f"Saved {counted(len(self.wb.recipe), 'step')} to '{self.path}'."

    @action
    def apply_recipe(self) -> Report:
        return self.wb.apply(self.path)

    @action
    def check(self) -> None:
        findings = self.wb.check()
        summary = f"Found {counted(len(findings), 'problem')}." if findings else "No problems found."
        notes = [*map(str, findings), *findings.skipped]
        self._say({"tone": "warning" if findings else "done", "text": summary, "notes": notes})
