"""What each weight is. Every edit asks here, through `ModelContext.weights`, and guesses nothing itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from workbench.model.structure import kinds
from workbench.model.structure.constants import is_constant
from workbench.model.structure.experts import Mixtures, SeenWeights, is_named_expert
from workbench.model.structure.layer_sizes import has_stock_forward, stored
from workbench.model.structure.tree import Layer, Slot, Tree, class_names, join
from workbench.tensors.chunks import shape_of
from workbench.tensors.shards import is_sharded

WeightRole = Literal["matrix", "experts", "router", "constant", "adapter", "embedding", "other"]
_SPARED: dict[WeightRole, str] = {"router": "a router", "constant": "a fixed constant", "adapter": "part of an adapter"}
_PACKED_CLASSES = {"Params4bit", "Int8Params"}  # bitsandbytes
_PACKED_KEYS = ("qweight", "weight_packed", "W_q")  # GPTQ and AWQ, compressed-tensors, HQQ
_COMPUTATIONS = {"WeightNorm": "weight norm", "SpectralNorm": "spectral norm", "BasePruningMethod": "a pruning mask"}


class Axes(NamedTuple):
    """Those of a weight along which its inputs and its outputs run."""

    inputs: int = 1
    outputs: int = 0


@dataclass(frozen=True)
class WeightInfo:
    """A "matrix" is the weight of a linear, conv, attention or recurrent layer. "experts" are matrices on axis 0.

    The axes are None where they are unknown or there are none. A convolution's kernel follows them.
    """

    slot: Slot
    role: WeightRole
    input_axis: int | None = None
    output_axis: int | None = None
    computed: str | None = None  # the layer's weight is made from this tensor by "weight norm", "a parametrization"...
    packed: bool = False  # it holds quantized codes, and not the weight's values

    @property
    def axes(self) -> Axes | None:
        return None if self.input_axis is None or self.output_axis is None else Axes(self.input_axis, self.output_axis)

    @property
    def is_prunable(self) -> bool:
        """Weight norm and spectral norm only scale, so zeros pass through them. Other parametrizations may not."""
        return self.is_matrix and (not self.is_parametrized or self.computed in ("weight norm", "spectral norm"))

    @property
    def is_parametrized(self) -> bool:
        return isinstance(self.slot.module, ParametrizationList)

    @property
    def is_matrix(self) -> bool:
        """Whether an edit of weight matrices takes it without its being named."""
        return self.role in ("matrix", "experts")

    @property
    def spared(self) -> str | None:
        """What it is, as in "a router", if edits leave it unless it is named."""
        return _SPARED.get(self.role)

    @property
    def obstacle(self) -> str | None:
        """Why the tensor cannot be read and written as the layer's weight. It continues "'fc.weight' ..."."""
        if self.packed:
            return f"is quantized ({type(self.slot.tensor).__name__}, {self.slot.tensor.dtype}), so it holds codes"
        return f"is not the layer's weight, which is computed by {self.computed}" if self.computed else None


class Weights:
    """`weights[slot]` or `weights[name]`, for one tree. `seen` runs the model, and is called only if that can tell."""

    def __init__(self, tree: Tree, seen: Callable[[], SeenWeights] = SeenWeights) -> None:
        self.tree, self._run = tree, seen
        self.seen: SeenWeights | None = None  # until a question needs the run
        self._known: dict[str, WeightInfo] = {}

    def __getitem__(self, item: Slot | str) -> WeightInfo:
        name = item if isinstance(item, str) else item.name
        if name not in self._known:
            self._known[name] = self._describe(self.tree.tensors[name])
        return self._known[name]

    def of_layer(self, layer: Layer) -> WeightInfo | None:
        """The tensor that is the layer's `weight`, or that stands behind it: `weight_v`, or packed codes."""
        found = (stored(layer.module, key) for key in ("weight", *_PACKED_KEYS))
        tensor = next((each for each in found if each is not None), None)
        slots = self.tree.aliases.get(id(tensor), [])
        return next((self[slot] for slot in slots if self.owner(slot)[0] is layer), None)

    def gain_of(self, slot: Slot) -> Slot | None:
        """The `g` of weight norm, if this is its `v`."""
        if self[slot].computed != "weight norm" or not slot.key.endswith(("_v", "original1")):
            return None
        return self.tree.tensors[slot.name[:-1] + ("g" if slot.key.endswith("_v") else "0")]

    def singular_vectors_of(self, slot: Slot) -> tuple[Slot, Slot, int] | None:
        """If spectral norm divides this tensor: its `u` and `v`, and the axis along which `u` runs."""
        if self[slot].computed != "spectral norm" or not slot.key.endswith(("_orig", "original")):
            return None
        layer, key = self.owner(slot)
        stem = join(slot.path, "0._") if self[slot].is_parametrized else join(slot.path, key + "_")
        step: Any = computing_steps(layer.module, key)[0]
        found = self.tree.tensors
        return (found[stem + "u"], found[stem + "v"], step.dim) if stem + "u" in found else None

    def owner(self, slot: Slot) -> tuple[Layer, str]:
        """The layer that uses the tensor, and the attribute as which it does: 'weight' for `weight_v`."""
        layer = self.tree.layers[slot.path]
        if layer.parent and layer.parent.parent and layer.parent.key == "parametrizations":
            return layer.parent.parent, layer.key
        stem, _, suffix = slot.key.rpartition("_")
        is_part = suffix in ("orig", "mask", "g", "v", "u") and _computation(slot.module, stem)
        return layer, stem if is_part else slot.key

    def observed(self) -> SeenWeights:
        """What a run shows of the weights. It is empty if there are no example inputs."""
        if self.seen is None:
            self.seen = self._run()
        return self.seen

    @functools.cached_property
    def mixtures(self) -> Mixtures:
        found: Mixtures = self.tree.memo.get(Mixtures) or Mixtures(self.tree, self.observed)
        if self.seen is None and not found.stacks:  # then it follows from the tree alone
            self.tree.memo[Mixtures] = found
        return found

    def _describe(self, slot: Slot) -> WeightInfo:
        layer, key = self.owner(slot)
        module, computed = layer.module, _computation(layer.module, key) if key != slot.key else None
        is_gain = computed == "weight norm" and slot.key.endswith(("_g", "original0"))
        is_main = not is_gain if computed == "weight norm" else not computed or stored(module, key) is slot.tensor
        packed = _is_packed(slot)
        role: WeightRole = "other"
        axes: tuple[int, int] | None = None
        if slot.is_parameter and is_main and (len(shape_of(slot.tensor) or (0, 0)) >= 2 or packed):
            role, axes = self._role(slot, module, key)
        if _is_in_adapter(self.tree.layers[slot.path]):
            role = "adapter"
        inputs, outputs = axes or (None, None)
        return WeightInfo(slot, role, inputs, outputs, computed, packed)

    def _role(self, slot: Slot, module: nn.Module, key: str) -> tuple[WeightRole, tuple[int, int] | None]:
        tensor = slot.tensor
        if kinds.is_embedding(module):
            return "embedding", (0, 1)
        if id(tensor) in self.mixtures.stacks:
            return "experts", self.mixtures.axes(slot)
        is_matrix = kinds.multiplies_by(module, key)
        axes = (kinds.input_axis(module), 1 - kinds.input_axis(module)) if is_matrix else None
        is_stock = has_stock_forward(module) or kinds.is_conv(module) or kinds.is_transposed_linear(module)
        if not (is_matrix and is_stock) and len(shape_of(tensor) or ()) == 2:
            axes = self.observed().axes.get(self.tree.first_name(tensor), axes)
        if any(kinds.is_embedding(other.module) for other in self.tree.aliases[id(tensor)]):
            return "embedding", axes
        if id(tensor) in self.mixtures.routers:
            return "router", axes
        if is_matrix or (axes and is_named_expert(slot)):
            return "constant" if is_constant(tensor) else "matrix", axes
        return "other", axes


def computing_steps(module: nn.Module, key: str) -> list[object]:
    """What computes this attribute of the module: parametrizations, or one of torch.nn.utils' hooks."""
    parametrizations = getattr(module, "parametrizations", None)
    if isinstance(parametrizations, nn.ModuleDict) and key in parametrizations:
        return list(parametrizations[key].children())
    hooks = module._forward_pre_hooks.values()
    return [hook for hook in hooks if key == getattr(hook, "name", getattr(hook, "_tensor_name", None))]


def _computation(module: nn.Module, key: str) -> str | None:
    steps = computing_steps(module, key)
    if not steps:
        return None
    names = {name.lstrip("_") for name in class_names(type(steps[0]))} if len(steps) == 1 else set()  # type: ignore[arg-type]
    return next((text for name, text in _COMPUTATIONS.items() if name in names), "a parametrization")


def _is_packed(slot: Slot) -> bool:
    tensor = slot.tensor
    if slot.key in _PACKED_KEYS or tensor.is_quantized or not _PACKED_CLASSES.isdisjoint(class_names(type(tensor))):
        return True
    if not slot.is_parameter:
        return False
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_sharded(tensor):
        return hasattr(tensor, "dequantize") and type(tensor).__module__.startswith(("torchao", "optimum"))
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return len(shape_of(tensor) or ()) >= 2
    return tensor.itemsize == 1 and any(hasattr(slot.module, slot.key + end) for end in ("_scale", "_scale_inv"))


def _is_in_adapter(layer: Layer) -> bool:
    """Ours, or peft's, whose layers list the attributes that hold an adapter."""
    return any(
        kinds.OUR_LORA in class_names(type(each.module))  # type: ignore[arg-type]
        or (each.parent is not None and each.key in getattr(type(each.parent.module), "adapter_layer_names", ()))
        or (each.parent is not None and each.key == "prompt_encoder" and hasattr(each.parent.module, "peft_config"))
        for each in (layer, *layer.ancestors())
    )
