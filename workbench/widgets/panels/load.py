"""The Load tab."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.checkpoints.reader import CheckpointReader, droppable, read_checkpoint
from workbench.checkpoints.rules import covering, matching, rename_one
from workbench.facade.methods import WorkbenchMethods
from workbench.model.structure.tree import is_within
from workbench.surgery.loading.edit import NothingFits
from workbench.surgery.loading.plan import FILLED, Transfer
from workbench.surgery.loading.report import LoadReport, rules_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.panel import Panel, action

_MATCHES = {"auto": "by name, finding renamings", "exact": "by name and my rules only", "order": "by order"}
_STATUSES = (
    "unreadable",
    "skipped",
    "missing",
    "unused",
    "adapted",
    "dropped",
    "loaded",
)  # what needs a look comes first


class LoadPanel(Panel):
    """Shows the plan for loading `source`, and loads it. The user can change the plan, through `wb.load`'s options.

    Those are `ema`, `key`, `match`, `adapt`, `rename`, `drop` and `label_offset`. `grid` and `model_grid` are text,
    such as "14×14". With `only_picked`, what is picked in the tree is the `target`.
    """

    title = "Load"
    tab_group = "Files"
    position = 70
    previewed = ("rule_from", "rule_to", "pattern")
    source = traitlets.CUnicode("").tag(sync=True)
    only_picked = traitlets.Bool(False).tag(sync=True)
    ema = traitlets.Bool(False).tag(sync=True)
    key = traitlets.Unicode("").tag(sync=True)
    match = traitlets.Unicode("auto").tag(sync=True)
    adapt = traitlets.Bool(True).tag(sync=True)
    rename = traitlets.Dict().tag(sync=True)
    drop = traitlets.List(traitlets.Unicode()).tag(sync=True)
    label_offset = traitlets.Int(0).tag(sync=True)
    grid = traitlets.Unicode("").tag(sync=True)
    model_grid = traitlets.Unicode("").tag(sync=True)
    rule_from = traitlets.Unicode("").tag(sync=True)
    rule_to = traitlets.Unicode("").tag(sync=True)
    pattern = traitlets.Unicode("").tag(sync=True)

    def __init__(self, wb: WorkbenchMethods, **traits: Any) -> None:
        self._downloaded: CheckpointReader | None = None
        self._downloaded_from = ""
        self._planned: tuple[Hashable, CheckpointReader, LoadReport] | None = None
        super().__init__(wb, **traits)

    def draw(self) -> Iterator[Block | None]:
        yield blocks.text("Load weights, also from a checkpoint that does not quite fit", "heading")
        yield blocks.row(
            blocks.entry("source", "From", placeholder="file, folder, URL or hf://org/name"),
            blocks.button("Plan", "plan", hint="Open it, downloading it if need be. The model does not change."),
        )
        if not self._address or (self._is_remote and self._downloaded_from != self._address):
            yield blocks.text("Plan shows what would be loaded, and lets you change that first.", "muted")
            return
        yield blocks.checkbox("only_picked", "Only into the picked layers")
        try:
            report = self._plan()[1]
        except WorkbenchError as error:  # the form stays, so that a bad rule can be taken back
            self.live.highlight([])
            yield blocks.text(str(error), "warning")
            yield from self._form()
            return
        self.live.highlight(report.skipped + report.missing)
        counts = Counter[str](step.status for step in report._steps)
        figures = {status: f"{counts[status]:,}" for status in reversed(_STATUSES) if counts[status]}
        filled = f"{len(report.changed):,} of {len(report.changed + report.skipped + report.missing):,}"
        whose = "the picked" if report.target else "the"
        yield blocks.facts({f"of {whose} parameters": percent(report.share, 1), "tensors filled": filled, **figures})
        yield from (blocks.text(note, "warning") for note in report._cautions)
        yield blocks.row(
            blocks.button("Load", "load", primary=True, disabled=not report.changed),
            blocks.button(
                "Leave out picked",
                "leave_picked",
                disabled=not self.target or self.only_picked,
                hint="They stay as they are",
            ),
        )
        yield from self._renamings(report)
        yield from self._form()
        yield self._table(report)

    def _renamings(self, report: LoadReport) -> Iterator[Block]:
        if report.rules and report.rules != self.rename and self.match == "auto":
            change = blocks.button("Change these rules", "use_rules", list(report.rules.items()))
            yield blocks.row(blocks.text(f"Renamed {rules_text(report.rules)}."), change)
        for number, proposal in enumerate(report.proposals[:3], 1):
            fresh = {old: new for old, new in proposal.items() if report.rules.get(old) != new}
            accept = blocks.button(f"Accept proposal {number}", "accept", list(proposal.items()))
            yield blocks.row(blocks.text(f"Perhaps {rules_text(fresh)}."), accept)

    def _form(self) -> Iterator[Block]:
        choices = [(f"Rename {old!r} to {new!r}", "forget_rule", old) for old, new in self.rename.items()]
        choices += [(f"Drop {pattern!r}", "forget_pattern", pattern) for pattern in self.drop]
        if rows := [[text, blocks.button("Remove", *call)] for text, *call in choices[:MOST_ROWS]]:
            yield blocks.table(["Rule", ""], rows, label="Your changes to the plan")
        yield blocks.details(
            "Change the plan",
            blocks.row(
                blocks.entry("rule_from", "Rename", placeholder="in the checkpoint"),
                blocks.entry("rule_to", "to", placeholder="in the model"),
                blocks.button("Add rule", "add_rule"),
            ),
            blocks.row(
                blocks.entry("pattern", "Drop", placeholder="path, glob or re:"), blocks.button("Add", "add_pattern")
            ),
            blocks.row(blocks.choice("match", "Match", _MATCHES), blocks.checkbox("adapt", "adapt shapes")),
            blocks.row(
                blocks.checkbox("ema", "averaged weights"), blocks.entry("key", "Entry", placeholder="found by itself")
            ),
            blocks.row(blocks.number("label_offset", "Background classes to drop", whole=True)),
            blocks.row(
                blocks.entry("grid", "Grid of patches", placeholder="14×14"),
                blocks.entry("model_grid", "in the model", placeholder="14×14"),
            ),
        )

    def _table(self, report: LoadReport) -> Block:
        """A row for each layer whose tensors fare alike."""
        groups: dict[tuple[int, str], list[Transfer]] = {}
        for step in report._steps:
            groups.setdefault((_STATUSES.index(step.status), _layer(step.name)), []).append(step)
        rows = []
        for (_, layer), steps in sorted(groups.items(), key=lambda group: group[0][0])[:MOST_ROWS]:
            first, sources = steps[0], _filling(steps)
            saved_layer = _layer(first.sources[0]) if first.sources else layer
            origin = f" from {saved_layer}" if saved_layer != layer else ""
            about = f"{first.status}{origin}{first.reason and ': '}{first.reason}"
            control = blocks.button("Leave out", "leave_out", sources) if sources else ""
            rows.append([first.name.removesuffix(".weight") if len(steps) == 1 else layer, about, control])
        label = f"The first {MOST_ROWS} of {len(groups):,} layers" if len(groups) > MOST_ROWS else "Layer by layer"
        return blocks.table(["Layer", "Plan", ""], rows, label=label, left=2)

    @property
    def _address(self) -> str:
        return self.source.strip().strip("'\"")  # a copied path often comes in quotes

    @property
    def _is_remote(self) -> bool:
        return "://" in self._address

    def _options(self) -> dict[str, Any]:
        grids = {name: _grid(getattr(self, name)) for name in ("grid", "model_grid")}
        options = {name: getattr(self, name) for name in ("ema", "match", "adapt", "rename", "drop", "label_offset")}
        if self.only_picked and not self.target:
            raise WorkbenchError("Pick the layers to fill, in the tree.")
        target = self.selection.roots if self.only_picked else None
        return options | grids | {"key": self.key.strip() or None, "target": target}

    def _for_file(self, options: dict[str, Any], checkpoint: CheckpointReader) -> dict[str, Any]:
        """`load` refuses a rule whose tensors are all dropped. The form keeps it, for when a drop is taken back."""
        names, used, needed = droppable(checkpoint), set[str](), set[str]()
        dropped = {name for pattern in self.drop for name in matching(pattern, names, "", required=False)}
        for name in names:
            rename_one(name, self.rename, used if name in dropped else needed)
        return options | {"rename": {old: new for old, new in self.rename.items() if old not in used - needed}}

    def _plan(self) -> tuple[CheckpointReader, LoadReport]:
        options = self._options()
        state = self._address, json.dumps(options), self.live.editor.revision
        if self._planned is None or self._planned[0] != state:
            checkpoint = self._downloaded if self._is_remote else read_checkpoint(self._address, key=options["key"])
            if checkpoint is None or (self._is_remote and self._downloaded_from != self._address):
                raise WorkbenchError("Click Plan first, to download it.")
            try:
                report = self.wb.load(checkpoint, dry_run=True, **self._for_file(options, checkpoint))
            except NothingFits as error:
                report = error.report
            self._planned = state, checkpoint, report
        return self._planned[1:]

    @action
    def plan(self) -> None:
        self._planned = None
        if not self._address:
            raise WorkbenchError("Type the path or the address of a checkpoint first.")
        if self._is_remote:
            self._downloaded, self._downloaded_from = read_checkpoint(self._address), self._address

    @action
    def load(self) -> LoadReport:
        try:
            checkpoint = self._plan()[0]
            return self.wb.load(checkpoint, **self._for_file(self._options(), checkpoint))
        except WorkbenchError:
            self._planned = None  # the file may have been saved over since the plan was made
            self.redraw()
            raise

    @action
    def use_rules(self, rules: list[tuple[str, str]]) -> None:
        self.match, self.rename = "exact", dict(rules)

    @action
    def accept(self, rules: list[tuple[str, str]]) -> None:
        self.rename = dict(rules)

    @action
    def add_rule(self) -> None:
        if not self.rule_from.strip() and not self.rule_to.strip():
            raise WorkbenchError("Type a part of a name in the checkpoint, and what the model calls it.")
        self.rename = self.rename | {self.rule_from.strip() or "^": self.rule_to.strip()}
        self.rule_from = self.rule_to = ""

    @action
    def add_pattern(self) -> None:
        if not self.pattern.strip():
            raise WorkbenchError("Type a path, a glob or re: and a regular expression, for names in the checkpoint.")
        self.drop, self.pattern = [*self.drop, self.pattern.strip()], ""

    @action
    def forget_rule(self, old: str) -> None:
        self.rename = {each: new for each, new in self.rename.items() if each != old}

    @action
    def forget_pattern(self, pattern: str) -> None:
        self.drop = [each for each in self.drop if each != pattern]

    @action
    def leave_picked(self) -> None:
        steps, roots = self._plan()[1]._steps, self.selection.roots
        picked = [step for step in steps if any(is_within(step.name, root) for root in roots)]
        if not (sources := _filling(picked)):
            raise WorkbenchError("The plan loads nothing into what is picked, so there is nothing to leave out.")
        self.leave_out(sources)

    @action
    def leave_out(self, sources: list[str]) -> None:
        """Drop these tensors of the checkpoint, in as few paths as cover them."""
        steps, tensors = self._plan()[1]._steps, self.live.editor.context.tree().tensors
        # A tied tensor stays as it is only if all its names are left out.
        chosen = set(sources)
        shared = {step.name: id(tensors[step.name].tensor) for step in steps if step.name in tensors}
        staying = {shared.get(step.name) for step in steps if not chosen.isdisjoint(step.sources)} - {None}
        sources = [*sources, *_filling([step for step in steps if shared.get(step.name) in staying])]
        kept = {source for step in steps if step.status != "dropped" for source in step.sources} - set(sources)
        self.drop = list(dict.fromkeys([*self.drop, *covering(sources, kept)]))

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._planned = self._downloaded = None


def _filling(steps: list[Transfer]) -> list[str]:
    return list(dict.fromkeys(source for step in steps if step.status in FILLED for source in step.sources))


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name


def _grid(text: str) -> tuple[int, ...] | None:
    sides = re.findall(r"\d{1,9}", text)
    if text.strip() and not re.fullmatch(r"[\s(]*\d{1,9}(\s*[x×X*, ]\s*\d{1,9})?[\s)]*", text):
        raise WorkbenchError(f"{text!r} is not a grid. Type its rows and columns, such as 14×14.")
    return (int(sides[0]), int(sides[-1])) if sides else None
