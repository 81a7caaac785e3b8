"""The `Workbench` methods that quantize."""

from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.quantizing.edit import Bits, Quantize
from workbench.surgery.quantizing.releasing import ReleaseGrids
from workbench.surgery.report import Report


class QuantizingMethods(Facade):
    def quantize(
        self,
        target: Target | None = None,
        bits: Bits = 8,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        activations: bool = False,
        method: str | None = None,
        average_bits: float | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Round the weights of the target's linear layers, convs and experts to a grid that holds in training.

        `bits` is 2 to 8, or a dict of those by layer. There is a scale for each output channel, or for each
        `group_size` of its inputs. Grids are `symmetric` at 8 bits or with `activations`, which also rounds the layers'
        inputs to int8 at each call. `method` is "round", or after `calibrate` by default "gptq".
        `average_bits` spreads that budget over the layers by their sensitivity. `bits` is then the most that one
        gets, or a list of the widths to choose from.
        The weights stay floats: size and speed come with `save_pretrained` or `export`.
        """
        edit = Quantize(target, bits, group_size, symmetric, activations, method, average_bits)
        return self._editor.apply(edit, dry_run=dry_run)

    def release_grids(self, target: Target | None = None, *, dry_run: bool = False) -> Report:
        """Make the target's quantized weights ordinary floats again. They keep their rounded values."""
        return self._editor.apply(ReleaseGrids(target), dry_run=dry_run)
