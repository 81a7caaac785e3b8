"""What no config can express, and the edit that it came with."""

import re
from collections.abc import Sequence

from workbench.base.errors import WorkbenchError, quoted
from workbench.surgery.edit import EDITS, effects_of
from workbench.surgery.lineage import PastStep


class Inexpressible(Exception):
    """`name` is the layer or tensor at fault, if that is known."""

    def __init__(self, cause: str, name: str = "", *, is_width: bool = False) -> None:
        super().__init__(cause)
        self.name, self.is_width = name, is_width

    def refusal(self, model: str, steps: Sequence[PastStep]) -> WorkbenchError:
        edits = self._suspects([step for step in steps if step.edit in EDITS and EDITS[step.edit].changes_structure])
        after = f"after {quoted(edits, last='or')}" if edits else "after a change by hand, such as a hook"
        is_cut = self.is_width and any(step.edit in edits and effects_of(step).cuts_widths for step in steps)
        advice = "Use uniform=True for that cut, or" if is_cut else "Undo that, or"
        return WorkbenchError(
            f"Nothing was written: {after}, no config of {model} describes this model. {self} "
            f"{advice} keep the model with wb.save() or wb.export()."
        )

    def _suspects(self, steps: list[PastStep]) -> list[str]:
        """The last edit that names the place, or a layer around it. Later edits may have renumbered the blocks."""
        likely = [step for step in steps if effects_of(step).cuts_widths == self.is_width] or steps * self.is_width
        texts = [(step.edit, repr((step.request, step.result))) for step in reversed(likely)]
        name = self.name
        while name:
            pattern = re.sub(r"\d+", r"\\d+", re.escape(name))
            if edit := next((edit for edit, text in texts if re.search(rf"[.']{pattern}'", text)), None):
                return [edit]
            name = name.rpartition(".")[0]
        return list(dict.fromkeys(step.edit for step in likely or steps))
