"""Telling, once for each change of structure, whether `from_pretrained` brings the model back."""

import weakref
from typing import Any

from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.journal.changes import Change
from workbench.model.running.context import ModelContext
from workbench.surgery.library_saving import follow_verdicts

# Each by the change that came last before it, so that it holds only while that is still the last.
_reported: "weakref.WeakKeyDictionary[Change, list[configs.Verdict]]" = weakref.WeakKeyDictionary()


def report_verdicts(verdicts: list[configs.Verdict], result: dict[str, Any], journal: Journal) -> list[str]:
    """For an edit that has updated configs: record whether they fit. Returns a note on each."""
    if verdicts:
        result["from_pretrained"] = all(verdict.fits for verdict in verdicts)
        _reported.update(dict.fromkeys(journal.changes[-1:], verdicts))
    return [verdict.note(result.get("config")) for verdict in verdicts]


def settle_verdicts(edit: str, context: ModelContext, journal: Journal, start: int, *, with_notes: bool) -> list[str]:
    """After the changes from `start` on. Returns a note on each misfit, unless the edit has given its own."""
    with_notes = with_notes and not any(change in _reported for change in journal.changes[start:])
    if journal.dry_run and not with_notes:
        return []
    verdicts = configs.verdicts(context, known=_reported.get(journal.changes[-1], ()))
    follow_verdicts(verdicts, edit, context.tree(), journal)
    return [verdict.note() for verdict in verdicts if with_notes and not verdict.fits]
