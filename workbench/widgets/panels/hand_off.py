"""Writing the model for someone who does not have this package."""

from collections.abc import Iterator
from typing import Any

import traitlets

from workbench.base.errors import WorkbenchError
from workbench.base.files import NotOurs, as_path
from workbench.saving.export.signature import ExportCall, input_names
from workbench.saving.pretrained.folder import listed_files
from workbench.saving.pretrained.saving import library_layer
from workbench.surgery.python_code import Code, call
from workbench.surgery.report import Report
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.needs import needs, notebook_variables
from workbench.widgets.panel import Panel, action

_FOLDER = "folder"
_FORMATS = {_FOLDER: "a folder for from_pretrained", ".onnx": "ONNX", ".pt2": "a torch.export program"}


class HandOffPanel(Panel):
    """Calls `wb.save_pretrained` if `format` is "folder", and `wb.export` if it is ".onnx" or ".pt2".

    `path` is where it writes. `tokenizer` names a variable of the notebook.
    """

    title = "Hand off"
    tab_group = "Files"
    position = 90
    follows_selection = False
    format = traitlets.Unicode(_FOLDER).tag(sync=True)
    path = traitlets.CUnicode("handed_off").tag(sync=True)
    tokenizer = traitlets.Unicode(None, allow_none=True).tag(sync=True)

    _dynamic: frozenset[tuple[str, int]] = frozenset()

    def show_busy(self, busy: bool) -> None:
        super().show_busy(busy)
        if not busy:  # the cell may have made a tokenizer
            self.redraw()

    def draw(self) -> Iterator[Block | None]:
        formats = {name: label for name, label in _FORMATS.items() if name != _FOLDER or self._has_library()}
        self.format = self.format if self.format in formats else next(iter(formats))
        yield blocks.text("Write the model so that it runs without this package", "heading")
        yield blocks.row(
            blocks.choice("format", "As", formats), blocks.entry("path", "Folder" if self.format == _FOLDER else "File")
        )
        missing = None if self.format == _FOLDER else needs(self, "Exporting", inputs=True)
        yield from [missing] if missing else self._draw_folder() if self.format == _FOLDER else self._draw_axes()
        agreed = self._path if self._holds_a_model() else ""
        label = "Replace" if agreed else "Write"
        yield blocks.row(blocks.button(label, "write", agreed, primary=True, disabled=bool(missing) or not self._path))
        if self._path:
            where = f"'{as_path(self._path).absolute()}'"
            yield blocks.text(f"It is loaded back and compared with the model, and only then kept as {where}.", "muted")
            yield blocks.code(self._code(overwrite=False))

    def _has_library(self) -> bool:
        try:
            library_layer(self.outline.tree)
        except WorkbenchError:
            return False
        return True

    def _draw_folder(self) -> Iterator[Block]:
        tokenizers = self._tokenizers()
        if self.tokenizer not in tokenizers:
            self.tokenizer = next(iter(tokenizers)) if len(tokenizers) > 1 else None
        if len(tokenizers) > 1:
            yield blocks.choice("tokenizer", "Tokenizer", {name: name or "none" for name in tokenizers})
        elif self.wb.trimmed_tokenizer is not None:
            yield blocks.text("The tokenizer of the trimmed vocabulary goes with it.")
        yield blocks.text(
            "Adapters are merged, uneven widths are padded if need be, and a model card is added.", "muted"
        )

    def _tokenizers(self) -> dict[str, Any]:
        """After a trim, only the new one fits, and it is the default."""
        kinds = ("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin")
        variables = notebook_variables() if self.wb.trimmed_tokenizer is None else []
        found = {name: each for name, each in variables if any(base.__name__ in kinds for base in type(each).__mro__)}
        return found | {"": None}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        if (example := self.outline.context.example) is None:
            return {}
        model = self.outline.tree.root.module
        inputs = ExportCall.of(example, model)
        names = input_names(inputs, model if example.forward is None else None)
        return {name: tuple(tensor.shape) for name, tensor in zip(names, inputs.tensors(), strict=True)}

    def _draw_axes(self) -> Iterator[Block]:
        def button(name: str, dim: int, size: int) -> Block:
            label = f"axis {dim}: {'any size' if (name, dim) in self._dynamic else size}"
            return blocks.button(label, "toggle_axis", name, dim)

        shapes = list(self._shapes().items())[:MOST_ROWS]
        rows = [[name, blocks.row(*(button(name, *each) for each in enumerate(shape)))] for name, shape in shapes]
        yield blocks.table(["Input", "Click an axis to let its size vary"], rows, label="Sizes of the inputs", left=2)
        yield blocks.text("Axes that must change with it, such as a mask's, follow by themselves.", "muted")

    @property
    def _path(self) -> str:
        path = self.path.strip().strip("'\"")  # a copied path often comes in quotes
        if self.format == _FOLDER or not path:
            return path
        return next((path.removesuffix(end) for end in (".onnx", ".pt2") if path.endswith(end)), path) + self.format

    def _holds_a_model(self) -> bool:
        if not self._path:
            return False
        return bool(listed_files(as_path(self._path))) if self.format == _FOLDER else as_path(self._path).is_file()

    def _options(self, *, overwrite: bool) -> dict[str, Any]:
        if self.format == _FOLDER:
            options: dict[str, Any] = {"tokenizer": self.tokenizer and Code(self.tokenizer)}
        else:
            shapes = self._shapes().items()
            axes = {name: [dim for dim in range(len(shape)) if (name, dim) in self._dynamic] for name, shape in shapes}
            options = {"dynamic": {name: dims for name, dims in axes.items() if dims}}
        return {name: value for name, value in (options | {"overwrite": overwrite}).items() if value}

    def _code(self, *, overwrite: bool) -> str:
        method = "wb.save_pretrained" if self.format == _FOLDER else "wb.export"
        return call(method, [self._path], self._options(overwrite=overwrite))

    def _context(self) -> object:
        return super()._context(), self._path

    @action
    def toggle_axis(self, name: str, dim: int) -> None:
        self._dynamic ^= {(name, dim)}

    @action
    def write(self, agreed_for: str = "", overwrite: bool = False) -> Report | None:
        """`agreed_for` is the path at which the user has been told that something will be replaced."""
        path, options = self._path, self._options(overwrite=overwrite)
        if (overwrite or self._holds_a_model()) and agreed_for != path:
            raise WorkbenchError(f"Nothing was written: '{path}' already exists. Look, and click again.")
        if "tokenizer" in options:
            if (tokenizer := self._tokenizers().get(self.tokenizer or "")) is None:
                raise WorkbenchError("That variable no longer holds a tokenizer. Choose again.")
            options["tokenizer"] = tokenizer
        try:
            report = (self.wb.save_pretrained if self.format == _FOLDER else self.wb.export)(path, **options)
        except NotOurs as error:
            text = f"Nothing was written: '{error.path}' is in the way, and is not as this package wrote it."
            retry = {"label": "Overwrite the files in the way", "action": ["write", path, True]}
            self._say({"tone": "error", "text": text, "retry": retry})
            return None
        return report
