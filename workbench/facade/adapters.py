"""`Workbench` methods for peft's folders of LoRA adapters."""

from workbench.base.files import PathLike
from workbench.facade.base import Facade
from workbench.saving.adapter import save_adapter
from workbench.surgery.loading.peft_adapter import LoadAdapter
from workbench.surgery.report import Report


class AdapterMethods(Facade):
    def load_adapter(self, source: PathLike, *, freeze: bool = True, dry_run: bool = False) -> Report:
        """Give the model the LoRA of a peft folder or `hf://org/name`, with the modules that were saved beside it.

        The adapter can then train on, or be merged with `merge_lora`. `freeze` freezes all else. A variant that is not
        supported, such as DoRA, is refused.
        """
        return self._editor.apply(LoadAdapter(source, freeze), dry_run=dry_run)

    def save_adapter(self, folder: PathLike, *, overwrite: bool = False) -> Report:
        """Write the model's LoRA as a folder that `peft.PeftModel.from_pretrained` and `load_adapter` read.

        Whatever else trains or has changed, such as a head, is stored whole. It replaces an adapter that workbench
        wrote, and any other only with `overwrite`.
        """
        return save_adapter(self._editor.context, folder, overwrite)
