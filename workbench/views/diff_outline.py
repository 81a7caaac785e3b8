"""A diff as rows: what its tree, its plot and its text form all show."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from workbench.base.errors import quoted
from workbench.base.formatting import counted, percent
from workbench.checkpoints.companions.group import form_of
from workbench.checkpoints.compare import Comparison, TensorDiff
from workbench.checkpoints.delta import Delta
from workbench.surgery.loading.report import rules_text
from workbench.views.checkpoint_outline import unreadable_text
from workbench.views.listing import Listing, chosen_rows
from workbench.views.name_tree import NameTree
from workbench.views.outline import shape_text


class DiffStyle(NamedTuple):
    symbol: str
    color: int  # among the six of the widgets and the plots
    tint: str


# The most drastic first. `statistics` is for running statistics and counters that moved, which no optimizer did.
LOOKS = {
    "removed": DiffStyle("−", 5, "#D55E0026"),
    "added": DiffStyle("+", 2, "#009E7326"),
    "reshaped": DiffStyle("◆", 3, "#CC79A726"),
    "changed": DiffStyle("●", 1, "#E69F0026"),
    "unreadable": DiffStyle("?", 5, ""),
    "renamed": DiffStyle("→", 4, "#56B4E926"),
    "statistics": DiffStyle("○", 1, ""),
}


class Tally(NamedTuple):
    """Some tensors taken together. `change` covers the learned ones whose shapes agree."""

    kinds: Counter[str]
    change: Delta
    renamed: int  # whatever else happened to them

    @property
    def kind(self) -> str:
        """The one word for all of them."""
        found = [kind for kind in LOOKS if self.kinds[kind]]
        is_partial = (
            found and found[0] in ("added", "removed", "reshaped") and self.kinds[found[0]] < self.kinds.total()
        )
        return "changed" if is_partial else next(iter(found), "unchanged")

    @property
    def counts(self) -> list[str]:
        """Each tensor counts once, by what happened to its values. Names are a matter apart."""
        kinds = self.kinds + Counter(unchanged=self.kinds["renamed"])
        words = {
            kind: kind for kind in ("changed", "statistics", "reshaped", "added", "removed", "unreadable", "unchanged")
        }
        words["statistics"] = "statistics moved"
        parts = [f"{kinds[kind]:,} {word}" for kind, word in words.items() if kinds[kind]]
        return parts + [f"{self.renamed:,} of all {self.kinds.total():,} renamed"] * bool(self.renamed)

    @property
    def text(self) -> str:
        """Words with no numbers, where they hold for every tensor."""
        values = {"unchanged" if kind == "renamed" else kind for kind in self.kinds}
        values -= {"unchanged"} if values == {"statistics", "unchanged"} else set()
        if len(values) != 1 or 0 < self.renamed < self.kinds.total():
            return ", ".join(self.counts)
        word = values.pop().replace("statistics", "statistics only")
        return word if not self.renamed else "renamed" if word == "unchanged" else f"{word}, renamed"

    def figures(self) -> tuple[str, str, str]:
        """The relative change, the cosine and the mask change, each empty if there is nothing to say."""
        change = self.change
        if not change.differing:
            return "", "", ""
        cosine = "" if math.isnan(change.cosine) else f"{change.cosine:.4f}"
        return change_text(change), cosine, percent(change.mask_change, None) if change.mask_change else ""


class DiffOutline:
    def __init__(self, difference: Comparison) -> None:
        self.difference = difference
        self.entries = difference._entries
        self.tree = NameTree(entry.name for entry in self.entries)
        self._kinds = [_kind(entry) for entry in self.entries]

    def tally(self, items: Iterable[int]) -> Tally:
        items = list(items)
        entries = [self.entries[item] for item in items]
        renamed = sum(entry.old_name is not None for entry in entries)
        # A tied tensor's names share one Change.
        changes = {id(entry.change): entry.share_of_layer if len(entries) > 1 else entry.change for entry in entries}
        total = sum(filter(None, changes.values()), Delta())
        return Tally(Counter(self._kinds[item] for item in items), total, renamed)

    def layers(self, items: Iterable[int] | None = None) -> dict[str, Tally]:
        """The layers that have learned tensors or NaN, in order of depth."""
        members: dict[str, list[int]] = {}
        for item in self.tree.under(0) if items is None else items:
            if self.entries[item].is_learned or self.entries[item].share_of_layer:
                members.setdefault(self.entries[item].layer, []).append(item)
        return {layer: self.tally(each) for layer, each in members.items()}

    def headline(self) -> list[str]:
        found = self.difference
        return [
            f"{found.a} → {found.b}",
            *(["identical"] if found.identical else self.tally(self.tree.under(0)).counts),
        ]

    def notes(self) -> list[str]:
        found, notes = self.difference, list(self.difference.notes)
        if found.unreadable:
            notes.append(unreadable_text(found.unreadable))
        if found.rules:
            notes.append(f"Renamed {rules_text(found.rules)}.")
        changes = {entry.name: entry.change for entry in self.entries if entry.change}
        if broken := {name: each.newly_nonfinite for name, each in changes.items() if each.newly_nonfinite}:
            notes.append(f"{counted(sum(broken.values()), 'value')} became NaN or infinite, in {quoted(broken, 3)}.")
        if broken := {name: each.still_nan for name, each in changes.items() if each.still_nan}:
            notes.append(f"Both sides have NaN at {counted(sum(broken.values()), 'position')}, in {quoted(broken, 3)}.")
        if any(entry.before and entry.after and entry.before.view == entry.after.view for entry in self.entries):
            notes.append(
                "The two sides share memory, so a change shows in both. To keep a model's weights for later, "
                "use copy.deepcopy(model.state_dict())."
            )
        return notes

    def listing(self, depth: int | None = None) -> Listing:
        rows, notes = chosen_rows(self.tree, depth)
        rows, notes = ([], []) if self.difference.identical else (rows, notes)
        tallies = [self.tally(self.tree.under(row)) for row in rows]
        details = ("" if (item := self.tree.items[row]) is None else detail_text(self.entries[item]) for row in rows)
        cells = [[tally.text, *tally.figures(), detail] for tally, detail in zip(tallies, details, strict=True)]
        layers = self.difference._layer_changes()
        if moved := [f"{change_text(layers[name]):>9}  {name}" for name in self.difference.most_moved(5)]:
            notes += ["Moved most:", *moved]
        headings = ("Status", "Change", "Cosine", "Mask", "Detail")
        tints = [LOOKS[tally.kind].tint if tally.kind in LOOKS else "" for tally in tallies]
        names = self.tree.indented(rows)
        return Listing(self.headline(), names, headings, cells, headings[1:4], notes + self.notes(), tints)


def _kind(entry: TensorDiff) -> str:
    return "statistics" if entry.status == "changed" and entry.is_statistic else entry.status


def change_text(change: Delta) -> str:
    if change.differing and not change.relative:  # as where a NaN was, which the norms leave out
        return "differs"
    if math.isfinite(change.relative):
        return percent(change.relative, None) if change.relative < 100 else f"{change.relative:.2g}×"
    return "NaN/Inf" if change.newly_nonfinite else "from 0"


def without_measure(changes: Iterable[Delta]) -> dict[str, list[int]]:
    """The places of the layers that a chart marks, since no finite height tells what happened to them."""
    places: dict[str, list[int]] = {}
    for place, change in enumerate(changes):
        if (is_broken := change.newly_nonfinite or change.still_nan) or not math.isfinite(change.relative):
            places.setdefault("NaN or Inf" if is_broken else "from zero", []).append(place)
    return places


def detail_text(entry: TensorDiff) -> str:
    before, after = entry.before, entry.after
    shapes = dict.fromkeys(shape_text(side.shape) for side in (before, after) if side)
    parts = [" → ".join(shapes)] if entry.change is None else []
    if entry.problem or entry.same_codes is not None:
        parts = [] if entry.same_codes else ["cannot be read" if entry.problem else "other codes"]
    elif before and after and form_of(before) != form_of(after):
        parts.append(f"{form_of(before)} → {form_of(after)}")
    return ", ".join([*parts, *([f"was {entry.old_name}"] if entry.old_name else [])])
