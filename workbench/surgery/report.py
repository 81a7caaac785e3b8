"""What an edit tells its user."""

import html
from dataclasses import dataclass, field
from typing import Any

from workbench.base.formatting import counted


@dataclass(repr=False)
class Report:
    """What an edit did, or with `dry_run=True` what it would do.

    `changed` names the layers or tensors. `notes` hold what might surprise. `code` repeats the edit. `result` is the
    plain data that the recipe keeps. `checked` lists what the model was seen to do after a change of structure.
    `drift` is how far a lossy edit moved the output, if that could be measured, and `drift_text` says on what data.
    """

    summary: str = ""
    changed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    dry_run: bool = False
    checked: list[str] = field(default_factory=list)
    drift: float | None = None
    drift_text: str = ""

    def _remarks(self) -> list[str]:
        return [*self.notes, self.drift_text] if self.drift_text else self.notes

    def _lines(self) -> list[str]:
        return [*self._remarks(), f"Ran afterwards: {', '.join(self.checked)}."] if self.checked else self._remarks()

    def _headline(self) -> str:
        return f"Dry run, so the model is as it was. {self.summary}" if self.dry_run else self.summary

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(f"  - {note}" for note in self._lines())])

    def _repr_html_(self) -> str:
        parts = [f"<b>{html.escape(self._headline())}</b>"]
        if lines := self._lines():
            parts.append(f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in lines)}</ul>")
        if self.changed:
            names = ", ".join(f"<code>{html.escape(name)}</code>" for name in self.changed[:200])
            more = " …" if len(self.changed) > 200 else ""
            parts.append(f"<details><summary>{counted(len(self.changed), 'name')}</summary>{names}{more}</details>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
