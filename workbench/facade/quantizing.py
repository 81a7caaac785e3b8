"""The `Workbench` method that quantises."""

from workbench.facade.base import Facade
from workbench.model.structure.targets import Target
from workbench.surgery.quantizing.edit import Bits, Quantize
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
        dry_run: bool = False,
    ) -> Report:
        """Round the weights of the target's linear layers, convs and experts to a grid that holds in training.

        `bits` is 2 to 8, or a dict of those by layer. There is a scale for each output channel, or for each
        `group_size` of its inputs. Grids are `symmetric` at 8 bits or with `activations`, which also rounds the layers'
        inputs to int8 at each call. `method` is "round", or after `calibrate` by default "gptq".
        The weights stay floats: size and speed come with `save_pretrained` or `export`.
        """
        return self._editor.apply(Quantize(target, bits, group_size, symmetric, activations, method), dry_run=dry_run)
