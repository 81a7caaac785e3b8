"""The results as docs/models.md holds them: one line for each edit, outcome and reason."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from tests.table.cell import NO_CHANGE, OWN_FORMAT, REFUSED, WORKS, Outcome
from tests.table.columns import COLUMNS
from tests.table.rows import ROWS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_HEADING = "## Results\n"
_ORDER = [WORKS, OWN_FORMAT, NO_CHANGE, REFUSED]


def read():
    """The outcome of each published cell, by (model, edit)."""
    results = PAGE.read_text(encoding="utf-8").partition(_HEADING)[2]
    listed = re.search(r"^Models: (.*?)\.$", results, re.M | re.S)
    models, cells, edit = re.split(r",\s", listed[1]) if listed else [], {}, ""
    for line in re.findall(r"^\|(.*)\|$", results, re.M)[2:]:
        first, status, named, reason = (part.strip() for part in line.split("|"))
        edit = first or edit
        names = (
            [name for name in models if (name, edit) not in cells]
            if re.match(r"(all|the other) \d", named)
            else named.split(", ")
        )
        cells |= {(name, edit): Outcome(status, reason) for name in names}
    return cells


def write(cells):
    models = [name for name in ROWS if any(model == name for model, _ in cells)]
    counts = Counter(outcome.status for (model, edit), outcome in cells.items() if model in ROWS and edit in COLUMNS)
    totals = ", ".join(f"{counts[status]} “{status}”" for status in _ORDER)
    lines = [f"Models: {', '.join(models)}.", "", f"Of {counts.total()} cells: {totals}.", ""]
    lines += ["| Edit | Outcome | Models | Why |", "|---|---|---|---|"]
    for edit in COLUMNS:
        groups = defaultdict(list)
        for model in (name for name in models if (name, edit) in cells):
            groups[cells[model, edit].status, _in_short(cells[model, edit].reason)].append(model)
        ordered = sorted(groups.items(), key=lambda item: (len(item[1]), -_ORDER.index(item[0][0])))
        is_whole = sum(map(len, groups.values())) == len(models)
        for index, ((status, reason), names) in enumerate(ordered):
            is_rest = is_whole and index == len(ordered) - 1
            named = f"{'the other' if index else 'all'} {len(names)}" if is_rest else ", ".join(names)
            lines.append(f"| {'' if index else edit} | {status} | {named} | {reason} |")
    head = PAGE.read_text(encoding="utf-8").partition(_HEADING)[0]
    PAGE.write_text(f"{head}{_HEADING}\n" + "\n".join(lines) + "\n", encoding="utf-8")


def _in_short(message):
    """Its first sentence, less the names and errors that differ from model to model."""
    text = re.sub(r" \(\w+Error.*", ".", message, flags=re.S)
    text = re.sub(r"'[\w.]+(?: \(\d+\))?'(?:(?:, | and )(?:'[^']*'|\d+ more))*", "…", text)
    text = re.sub(r"^(Nothing (?:was )?changed|This change does not fit): (.)", lambda found: found[2].upper(), text)
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0].replace("|", "/").replace("….", "…")
