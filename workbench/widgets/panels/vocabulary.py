"""Trimming the vocabulary to some texts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.formatting import counted, saving, short_number
from workbench.integrations.tokenizing.source import backend_of
from workbench.model.running.renumbering import numbering_of
from workbench.surgery.embeddings import find_embedding
from workbench.surgery.report import Report
from workbench.surgery.vocabulary.edit import TrimReport
from workbench.widgets import blocks
from workbench.widgets.blocks import Block
from workbench.widgets.measured import Measured
from workbench.widgets.needs import notebook_variables
from workbench.widgets.panel import Panel, action

_TRIMMED, _FILE = "wb.trimmed_tokenizer", "a text file"  # neither can be the name of a variable


class VocabularyPanel(Panel):
    """Calls `wb.trim_vocabulary`. `tokenizer` and `texts` name variables of the notebook, and `path` a text file."""

    title = "Vocabulary"
    tab_group = "Compress"
    position = 48
    follows_selection = False
    tokenizer = traitlets.Unicode("").tag(sync=True)
    texts = traitlets.Unicode("").tag(sync=True)
    path = traitlets.Unicode("").tag(sync=True)

    _trial: Measured[TrimReport] | None = None

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy)
        if not busy:  # the cell may have made a tokenizer, or texts
            self.redraw()

    def _tokenizers(self) -> dict[str, Any]:
        """After a trim, only the new one fits."""
        if (trimmed := self.wb.trimmed_tokenizer) is not None:
            return {_TRIMMED: trimmed}
        return {name: value for name, value in notebook_variables() if backend_of(value) is not None}

    def draw(self) -> Iterator[Block | None]:
        context = self.live.editor.context
        try:
            table = find_embedding(context, None, self.outline.tree, "trim")
        except WorkbenchError as error:
            yield blocks.text("Drop the tokens that your texts do not need", "heading")
            yield blocks.text(str(error), "muted")
            return
        yield blocks.text(f"{table.path}: {counted(len(table.module.get_parameter('weight')), 'token')}", "heading")
        if self.wb.trimmed_tokenizer is not None:
            yield blocks.text("The ids have changed, and the old tokenizer no longer fits. Take the new one:")
            yield blocks.code(f"tokenizer = {_TRIMMED}")
        elif numbering_of(context):
            yield blocks.text("The ids have changed, and the tokenizer from before no longer fits.", "muted")
        if not (tokenizers := self._tokenizers()):
            yield blocks.text("Trimming needs the model's tokenizer in a variable. Run this in a cell:", "warning")
            yield blocks.code("tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)")
            return
        sources = {name: f"{name} ({counted(len(value), 'text')})" for name, value in _texts().items()} | {_FILE: _FILE}
        self.tokenizer = self.tokenizer if self.tokenizer in tokenizers else next(iter(tokenizers))
        self.texts = (
            self.texts if self.texts in sources else max(_texts(), key=lambda n: len(_texts()[n]), default=_FILE)
        )
        yield blocks.row(
            blocks.choice("tokenizer", "Tokenizer", list(tokenizers)), blocks.choice("texts", "Texts", sources)
        )
        yield blocks.entry("path", "File", placeholder="UTF-8, one text to a line") if self.texts == _FILE else None
        yield blocks.text("Other text is still encoded, in smaller pieces.", "muted")
        yield blocks.row(
            blocks.button("Apply", "trim", primary=True),
            blocks.button("Dry run", "try_out", hint="Count the tokens, and leave the model as it is"),
        )
        if self._trial is not None:
            yield self._trial.warning()
            yield from _outcome(self._trial.value)

    def _trim(self, *, dry_run: bool) -> TrimReport:
        tokenizer, texts = self._tokenizers().get(self.tokenizer), _texts().get(self.texts)
        if self.texts == _FILE:
            if not self.path.strip():
                raise WorkbenchError("Enter the path of a text file, or put a list of texts in a variable.")
            try:
                texts = Path(self.path.strip()).expanduser().read_text("utf-8").splitlines()
            except (OSError, ValueError) as error:
                raise WorkbenchError(f"Cannot read {self.path!r} as UTF-8 text ({describe_error(error)}).") from error
        if tokenizer is None or texts is None:
            raise WorkbenchError("That variable no longer holds a tokenizer or texts. Choose again.")
        return self.wb.trim_vocabulary(tokenizer, texts, dry_run=dry_run)

    def _chosen(self) -> object:
        return id(self._tokenizers().get(self.tokenizer)), hash(tuple(map(id, _texts().get(self.texts, ()))))

    @action
    def try_out(self) -> None:
        self._trial = None
        report = self._trim(dry_run=True)
        self._trial = Measured(
            self, report, "Dry run", form=["tokenizer", "texts", "path"], pick=False, also=self._chosen
        )

    @action
    def trim(self) -> Report:
        report, self._trial = self._trim(dry_run=False), None
        report.notes = [note.replace("report.tokenizer", _TRIMMED) for note in report.notes]
        return report


def _outcome(report: TrimReport) -> Iterator[Block]:
    pairs = {"tokens": report.tokens, "parameters": report.parameters}
    yield blocks.facts({n: f"{short_number(a)} → {short_number(b)}{saving(a, b)}" for n, (a, b) in pairs.items()})
    rows = [[reason, f"{count:,}"] for reason, count in report.reasons.items()]
    yield blocks.table(["Kept for", "Tokens"], rows, label="Why tokens stay")


def _texts() -> dict[str, list[str] | tuple[str, ...]]:
    lists = {name: each for name, each in notebook_variables() if type(each) in (list, tuple)}
    return {name: each for name, each in lists.items() if each and type(each[0]) is str}
