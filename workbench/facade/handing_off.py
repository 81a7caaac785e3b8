"""The `Workbench` method that writes a folder for transformers or diffusers."""

from typing import Any

from workbench.base.files import PathLike
from workbench.facade.base import Facade
from workbench.saving.pretrained.saving import PretrainedReport, hand_off


class HandOffMethods(Facade):
    def save_pretrained(
        self, folder: PathLike, *, tokenizer: Any = None, tolerance: float | None = None, overwrite: bool = False
    ) -> PretrainedReport:
        """Write a folder that plain transformers or diffusers loads, with a model card. The model stays as it is.

        LoRA is merged, low-rank factors are multiplied back, and uneven widths go into per-layer config entries or are
        padded with zeros. The folder is loaded back, and kept only if its output is within the relative `tolerance` of
        the model's. `tokenizer` may also be a processor; after `trim_vocabulary` it defaults to the trimmed one.
        It replaces the unchanged files of an earlier call, and other files only with `overwrite`.
        """
        with self._editor.lock:
            return hand_off(self._editor.context, self._editor, folder, tokenizer, tolerance, overwrite)
