"""Writing a model as a `torch.export` program or as ONNX, and checking the file by running it."""

from workbench.exporting.export import ExportReport, export

__all__ = ["ExportReport", "export"]
