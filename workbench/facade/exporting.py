"""The `Workbench` method that exports."""

from workbench.exporting.export import ExportReport, export_subject
from workbench.facade.base import Facade
from workbench.files import PathLike


class ExportMethods(Facade):
    def export(self, path: PathLike, *, dynamic_batch: bool = False, tolerance: float | None = None) -> ExportReport:
        """Write the model in eval mode as a `torch.export` program (`.pt2`) or as ONNX (`.onnx`).

        The file is run on the example inputs, and kept only if its output is within the relative `tolerance` of the
        model's. It takes inputs of the example's shapes, or with `dynamic_batch=True` any size of their first axis.
        """
        return export_subject(self._editor.subject, path, dynamic_batch, tolerance)
