"""The `Workbench` method that exports."""

from workbench.base.files import PathLike
from workbench.facade.base import Facade
from workbench.saving.export.export import ExportReport, export_context


class ExportMethods(Facade):
    def export(
        self, path: PathLike, *, dynamic_batch: bool = False, tolerance: float | None = None, overwrite: bool = False
    ) -> ExportReport:
        """Write the model in eval mode as a `torch.export` program (`.pt2`) or as ONNX (`.onnx`).

        The file is run on the example inputs, and kept only if its output is within the relative `tolerance` of the
        model's. It takes inputs of the example's shapes, or with `dynamic_batch=True` any size of their first axis.
        It replaces an earlier export, and any other file only with `overwrite`.
        """
        return export_context(self._editor.context, path, dynamic_batch, tolerance, overwrite)
