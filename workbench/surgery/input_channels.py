"""Giving a model's first convolution another number of input channels."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from workbench.analysis.channels.computed_weights import lengths_of, normed_weight
from workbench.analysis.measure.calibration_data import calibration_of
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.base.torch_private import pytree, registered
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.observing import keeping_random_state
from workbench.model.running.trace import Trace
from workbench.model.state.lora_layer import lora_of
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree
from workbench.model.structure.weights import Weights
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.report import Report
from workbench.tensors.bitmask import BitMask
from workbench.tensors.chunks import require_values

_Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d
_COUNT_NAMES = ("in_chans", "in_channels", "num_channels", "input_channels", "num_mel_bins")
_STATISTICS = ("image_mean", "image_std", "pixel_mean", "pixel_std")  # of a detector that normalizes its own input


class Packing(NamedTuple):
    """How a space-to-depth stem lays `blocks` neighboring pixels along the channel axis."""

    blocks: int = 1
    channel_major: bool = False  # RRRRGGGGBBBB, as from nn.PixelUnshuffle, and not RGBRGBRGBRGB


def adapt_input_weight(weight: Tensor, channels: int, packing: Packing) -> Tensor:
    """A first convolution's weight for `channels` input channels: summed for one, or else repeated and rescaled."""
    exact = weight if weight.dtype == torch.float64 or weight.is_complex() else weight.float()
    if packing.channel_major:
        split = torch.unflatten(exact, 1, (-1, packing.blocks)).transpose(1, 2)
    else:
        split = torch.unflatten(exact, 1, (packing.blocks, -1))
    present = split.shape[2]
    if channels == 1:
        split = split.sum(2, keepdim=True)
    else:
        split = split[:, :, torch.arange(channels, device=weight.device) % present] * (present / channels)
    return (split.transpose(1, 2) if packing.channel_major else split).flatten(1, 2).contiguous().to(weight.dtype)


def find_stems(tree: Tree, traced: Trace | None) -> list[Layer]:
    """The first convolution, and each other that takes as many channels and that no earlier layer could feed."""
    declared = [layer for layer in configs.declared_layers(tree, "first_conv") if isinstance(layer.module, _Conv)]
    order = dict.fromkeys([*(traced.run_order if traced else ()), *tree.layers])
    convs = [(tree.layers[path], conv) for path in order if isinstance(conv := tree.layers[path].module, _Conv)]
    if not convs:
        return []
    first: Any = declared[0].module if declared else convs[0][1]
    stems = {id(layer.module): layer for layer in declared}
    for layer, conv in convs:
        if conv.in_channels == first.in_channels and (conv is first or first.in_channels < first.out_channels):
            stems.setdefault(id(conv), layer)
        if conv.out_channels == first.in_channels or (first.in_channels > 4 and id(first) in stems):
            break  # past this point, a matching count could be a coincidence
    return list(stems.values())


def packing_of(tree: Tree, stem: Layer, traced: Trace | None, channels: int | None = None) -> Packing | None:
    """Found by trying the layers before the stem, or else from `channels`, the count that the model takes.

    None when nothing shows whether the input is packed.
    """
    conv: Any = stem.module
    for layer in tree.layers.values():
        if layer is stem or (layer.tensors and isinstance(layer.module, _Conv)):
            break
        probed = None if layer.children or layer.tensors else _probe(layer.module)
        if probed and conv.in_channels % probed.blocks == 0:
            return probed
    shape = traced.input_shapes.get("", ()) if traced else ()
    if channels is None and len(shape) == conv.weight.ndim:
        channels = shape[1]
    channels = channels or getattr(tree.root.module, "in_chans", None)
    if not isinstance(channels, int) or channels < 1 or conv.in_channels % channels:
        return None
    blocks = conv.in_channels // channels
    return Packing(blocks) if math.isqrt(blocks) ** 2 == blocks else None


def _probe(module: nn.Module) -> Packing | None:
    image = torch.arange(2.0, device="cpu").view(1, 2, 1, 1).repeat(1, 1, 48, 48)  # each channel holds its own index
    try:
        with keeping_random_state(module), torch.no_grad():
            origins = module.forward(image)[0, :, 0, 0].tolist()
    except Exception:  # it takes something else, so it is no space-to-depth layer
        return None
    blocks = len(origins) // 2
    for channel_major, expected in ((False, [0, 1] * blocks), (True, [0] * blocks + [1] * blocks)):
        if blocks > 1 and origins == expected:
            return Packing(blocks, channel_major)
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class SetInputChannels(Edit):
    kind = "set_input_channels"
    positional = ("channels", "target")
    changes_structure = True
    channels: int
    target: Target | None = None

    def resolve(self, context: ModelContext) -> Self:
        checked = dataclasses.replace(self, channels=arguments.whole_number("channels", self.channels, low=1))
        return checked if self.target is None else Edit.resolve(checked, context)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        traced = context.trace_if_it_runs(tree)
        stems = find_stems(tree, traced) if self.target is None else self._named_stems(context, tree)
        if not stems:
            raise WorkbenchError("Found no convolution to adapt. Name the one that takes the input with target=.")
        packings = {stem.path: packing_of(tree, stem, traced) or Packing() for stem in stems}
        present = _channel_count(stems[0], packings[stems[0].path])
        if all(_channel_count(stem, packings[stem.path]) == self.channels for stem in stems):
            return Report(f"Nothing changed: the model already takes {counted(self.channels, 'channel')}.")
        _adapt_all({stem: packings[stem.path] for stem in stems}, self.channels, journal)
        notes = []
        if context.example is not None:
            inputs = _adapted_inputs(context.example.inputs, present, self.channels)
            journal.set_attribute(context, "example", dataclasses.replace(context.example, inputs=inputs))
            notes.append(f"The example inputs now have {counted(self.channels, 'channel')} too.")
        if calibration_of(context) is not None:
            notes.append("The calibration batches are as they were. Calibrate again before an edit that uses them.")
        method = "summed" if self.channels == 1 else f"{'repeated' if self.channels > present else 'cut'} and rescaled"
        return Report(
            f"Adapted {quoted(packings)} from {present} to {counted(self.channels, 'input channel')}: "
            f"the weights were {method}.",
            changed=list(packings),
            notes=notes,
            result={"layers": {path: list(packing) for path, packing in packings.items()}},
        )

    def _named_stems(self, context: ModelContext, tree: Tree) -> list[Layer]:
        """The first convolution of each branch in the target."""
        stems: dict[str, Layer] = {}
        for part in self.target if isinstance(self.target, list) else [self.target]:
            convs = [layer for layer in context.select(part)._layers() if isinstance(layer.module, _Conv)]
            for layer in convs:
                if layer.module.in_channels == convs[0].module.in_channels:
                    stems[layer.path] = tree.layers[layer.path]
                if layer.module.out_channels == convs[0].module.in_channels:
                    break
        return list(stems.values())

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return any(Packing(*packing) != Packing() for packing in result.get("layers", {}).values())

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        channels = arguments.whole_number("channels", request["channels"], low=1)
        tree, recorded = context.tree(), result.get("layers", {})
        _adapt_all({tree.layer(path): Packing(*packing) for path, packing in recorded.items()}, channels, journal)


def set_input_channels(
    model: nn.Module, channels: int, target: Target | None = None, *, inputs: Any = None, dry_run: bool = False
) -> Report:
    """Make the first convolution take `channels` channels. `inputs` are an example with the present count."""
    return perform_once(SetInputChannels(channels, target), model, inputs, dry_run=dry_run)


def _channel_count(stem: Layer, packing: Packing) -> int:
    return int(getattr(stem.module, "in_channels", 0)) // packing.blocks


def _adapt_all(packings: Mapping[Layer, Packing], channels: int, journal: Journal) -> None:
    weights = Weights(Tree(journal.model))
    counts = {stem: _adapt(stem, channels, packing, weights, journal) for stem, packing in packings.items()}
    for old in dict.fromkeys(counts.values()):
        configs.follow_size([stem for stem in counts if counts[stem] == old], old, channels, journal, _COUNT_NAMES)
        for module in journal.model.modules():
            _adapt_statistics(module, old, channels, journal)


def _adapt_statistics(module: nn.Module, present: int, channels: int, journal: Journal) -> None:
    """Each new channel is normalized as the one whose weights it has. A single one takes the average."""
    sources = [index % present for index in range(channels)]
    for name in _STATISTICS:
        if isinstance(values := vars(module).get(name), list | tuple) and len(values) == present:
            listed = [sum(values) / present] if channels == 1 else [values[index] for index in sources]
            journal.set_attribute(module, name, type(values)(listed))
        elif (buffer := registered(module._buffers, name)) is not None and buffer.numel() == present > 1:
            shape, flat = [channels if size == present else 1 for size in buffer.shape], buffer.flatten()
            journal.assign(buffer, (flat.mean() if channels == 1 else flat[sources]).view(shape))


def _adapt(stem: Layer, channels: int, packing: Packing, weights: Weights, journal: Journal) -> int:
    """Returns the count that it had."""
    conv, info = stem.module, weights.of_layer(weights.tree.layers[stem.path])
    if not isinstance(conv, _Conv) or conv.groups != 1 or info is None:
        raise WorkbenchError(
            f"'{stem.path}' cannot be adapted, because it is not a convolution with one group. If another takes the "
            "input, name it with target=. Otherwise put a new layer in its place with wb.replace()."
        )
    weight, gain = info.slot.tensor, weights.gain_of(info.slot)
    if info.obstacle and (gain is None or math.prod(gain.tensor.shape[1:2]) > 1):
        raise WorkbenchError(f"'{info.slot.name}' {info.obstacle}. Put a new layer in its place with wb.replace().")
    if not weight.is_meta:
        require_values(info.slot.name, weight)
    present, lora = _channel_count(stem, packing), lora_of(conv)
    for tensor in (weight,) if lora is None else (weight, lora.A):  # the adaptation is linear, so the update follows
        mask = journal.mask(tensor)
        values = tensor.detach() if gain is None else normed_weight(tensor.detach(), gain.tensor.detach())
        journal.assign(tensor, adapt_input_weight(values, channels, packing))
        if mask is not None:  # a new weight stays masked if all that it came from was
            kept = adapt_input_weight((~mask.dense()).float(), channels, packing)
            journal.set_mask(tensor, BitMask.from_dense(kept == 0))
    if gain is not None:
        journal.assign(gain.tensor, lengths_of(weight.detach(), gain.tensor).to(gain.tensor.dtype))
        if "weight" in vars(conv):  # the hook's last result
            journal.set_attribute(conv, "weight", weight.detach().clone())
    journal.set_attribute(conv, "in_channels", channels * packing.blocks)
    for layer in stem.ancestors():  # models check their input against these
        for name in _COUNT_NAMES:
            if type(value := vars(layer.module).get(name)) is int and value == present:
                journal.set_attribute(layer.module, name, channels)
    return present


def _adapted_inputs(inputs: Any, present: int, channels: int) -> Any:
    def adapt(tensor: Tensor) -> Tensor:
        axis = next((axis for axis in (1, -3, -1) if tensor.ndim >= 3 and tensor.shape[axis] == present), None)
        if axis is None or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
            return tensor
        return tensor.index_select(axis, torch.arange(channels, device=tensor.device) % present)

    return pytree.tree_map_only(Tensor, adapt, dict(inputs) if isinstance(inputs, Mapping) else inputs)
