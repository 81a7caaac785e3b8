"""`Workbench` methods that load checkpoints."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from workbench.checkpoints.reader import Source
from workbench.checkpoints.rules import Patterns, Rules
from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.input_channels import SetInputChannels
from workbench.surgery.loading.edit import Load
from workbench.surgery.loading.report import LoadReport
from workbench.surgery.report import Report


class LoadingMethods(Facade):
    def load(
        self,
        source: Source,
        *,
        target: Target | None = None,
        ema: bool = False,
        strict: bool = False,
        match: str = "auto",
        rename: Rules | None = None,
        drop: Patterns | None = None,
        filter_fn: Callable[..., Mapping[str, Tensor]] | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> LoadReport:
        """Load what fits from a file, a folder, a URL, `hf://org/name`, a state dict or another model.

        With a `target`, only those layers are filled, and the report speaks of them alone. Clear renamings are found
        and applied, and stems, 1×1 convs and position embeddings are adapted. `strict=True` refuses anything skipped,
        missing or unused. `match` is "auto", "exact" or "order". The other `options` are `key`, `adapt`,
        `label_offset`, `grid`, `model_grid`, `input_size`, `first_conv`, `classifier`, `in_chans`, `load_fn`, `sha256`
        and `cache_dir`.
        """
        options |= {"target": target, "ema": ema, "strict": strict, "match": match, "rename": rename, "drop": drop}
        report = self._editor.apply(Load.of(source, filter_fn=filter_fn, **options), dry_run=dry_run)
        assert isinstance(report, LoadReport)
        return report

    def set_input_channels(self, channels: int, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Make the model take `channels` input channels. `target` names the first convolution, should it not be found.

        Its weights are summed for one channel, and otherwise repeated and rescaled. The example inputs follow.
        """
        return self._editor.apply(SetInputChannels(channels, target), dry_run=dry_run)
