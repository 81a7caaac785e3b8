"""The `Workbench` method that exports."""

from workbench.base.files import PathLike
from workbench.facade.base import Facade
from workbench.saving.export.axes import Dynamic
from workbench.saving.export.export import ExportReport, export_context


class ExportMethods(Facade):
    def export(
        self,
        path: PathLike,
        *,
        dynamic: Dynamic | None = None,
        dynamic_batch: bool = False,
        tolerance: float | None = None,
        overwrite: bool = False,
    ) -> ExportReport:
        """Write the model in eval mode as a `torch.export` program (`.pt2`) or as ONNX (`.onnx`).

        The file is run on the example inputs, and kept only if its output is within the relative `tolerance` of the
        model's. It takes the example's shapes, except along the axes in `dynamic`, such as `{"input_ids": [0, 1]}`,
        and those that go with them. Each is checked at several sizes, and the report gives its limits.
        `dynamic_batch=True` adds the first axis of the first input. ONNX holds quantized weights as integers.
        It replaces an earlier export, and any other file only with `overwrite`.
        """
        return export_context(self._editor.context, path, dynamic, dynamic_batch, tolerance, overwrite)
