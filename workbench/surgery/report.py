"""What an edit tells its user."""

import html
from dataclasses import dataclass, field
from typing import Any


@dataclass(repr=False)
class Report:
    """What an edit did, or with `dry_run=True` what it would do.

    `changed` names the layers or tensors. `notes` hold what might surprise. `code` repeats the edit. `result` is the
    plain data that the recipe keeps.
    """

    summary: str = ""
    changed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    dry_run: bool = False

    def _headline(self) -> str:
        return f"Dry run, so the model is as it was. {self.summary}" if self.dry_run else self.summary

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(f"  - {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        parts = [f"<b>{html.escape(self._headline())}</b>"]
        if self.notes:
            parts.append(f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in self.notes)}</ul>")
        if self.changed:
            names = ", ".join(f"<code>{html.escape(name)}</code>" for name in self.changed[:200])
            more = " …" if len(self.changed) > 200 else ""
            parts.append(f"<details><summary>{counted(len(self.changed), 'name')}</summary>{names}{more}</details>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def saving(before: int, after: int) -> str:
    """Such as " (−25%)", to follow a size. It is empty if nothing was saved."""
    if after >= before:
        return ""
    share = 1 - after / before
    if share >= 0.01:
        return f" (−{share:.0%})"
    return f" (−{100 * share:.1g}%)" if share >= 1e-4 else " (under 0.01% less)"


def short_number(value: float) -> str:
    """11,689,512 as "11.7 M"."""
    for size, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.{0 if value >= size * 99.95 else 1}f} {unit}"
    return f"{value:.0f}"
