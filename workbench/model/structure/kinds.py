"""What sort of layer a module is."""

import re

from torch import nn

from workbench.base.torch_private import ConvNd, NormBase
from workbench.model.structure.tree import Layer, Slot, class_forward, class_names

_NORM_NAME = re.compile(r"Norm([123]d|Act([123]d)?|Fp32|Gated)?$")
_NORMS = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm)
OUR_LORA = "workbench.model.state.lora_layer.LoRA"
_MACHINERY = {
    "FakeQuantizeBase",
    "ObserverBase",
    "QuantStub",
    "DeQuantStub",
    OUR_LORA,
}
# `weight_orig` and `weight_v` are what torch.nn.utils leaves in place of a weight. Zeros in them are zeros in it.
_MATRIX_KEYS = ("weight", "weight_orig", "weight_v")


def is_conv(module: nn.Module) -> bool:
    return isinstance(module, ConvNd)


def is_transposed_linear(module: nn.Module) -> bool:
    """transformers' `Conv1D`: a linear layer whose weight is (inputs, outputs)."""
    return "Conv1D" in class_names(type(module)) and hasattr(module, "nf")  # type: ignore[arg-type]


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed_linear(module)


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def is_norm(module: nn.Module) -> bool:
    """PyTorch's norms, and the ones that libraries write for themselves, such as `LlamaRMSNorm`."""
    if isinstance(module, _NORMS):
        return True
    named = any(_NORM_NAME.search(base.__name__) for base in type(module).__mro__)
    return named and not any(is_linear(m) or is_conv(m) or isinstance(m, _NORMS) for m in module.modules())


def has_running_statistics(module: nn.Module) -> bool:
    """Ones that training can move. A detector's FrozenBatchNorm only stores them, as it does its weight."""
    if "weight" in module._buffers and "Frozen" in type(module).__name__:
        return False
    return any(key.startswith("running_") and value is not None for key, value in module._buffers.items())


def is_activation(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention | nn.Softmax | nn.LogSoftmax | nn.Softmin | nn.Softmax2d | nn.GLU):
        return False
    if any(base.__module__ == nn.ReLU.__module__ for base in type(module).__mro__):
        return True
    return type(module).__module__.endswith(".activations") and not module._modules


def is_quantizable(module: nn.Module) -> bool:
    return is_conv(module) or is_linear(module)


def is_quantized(module: nn.Module) -> bool:
    """A linear or conv layer in its quantization-aware form."""
    return is_quantizable(module) and hasattr(module, "weight_fake_quant")


def is_leaf(layer: Layer) -> bool:
    """It has no layers under it. Quantizers, parametrizations and LoRA are part of the layer that they serve."""
    return not _is_machinery(layer) and all(_is_machinery(child) for child in layer.children)


def _is_machinery(layer: Layer | None) -> bool:
    while layer is not None:
        names = class_names(type(layer.module))  # type: ignore[arg-type]
        if layer.key in ("parametrizations", "weight_fake_quant") or not names.isdisjoint(_MACHINERY):
            return True
        layer = layer.parent
    return False


def multiplies_by(module: nn.Module, key: str) -> bool:
    """Whether this attribute is a weight matrix of a linear, conv, attention or recurrent layer."""
    if isinstance(module, nn.MultiheadAttention):
        return key.endswith("_proj_weight")
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return key.startswith("weight_")
    return key in _MATRIX_KEYS and (is_quantizable(module) or isinstance(module, nn.Bilinear))


def is_weight_matrix(slot: Slot) -> bool:
    return slot.is_parameter and multiplies_by(slot.module, slot.key)


def input_axis(module: nn.Module) -> int:
    """The axis of the layer's weight along which its inputs run."""
    return 0 if is_transposed_linear(module) or (is_conv(module) and module.transposed) else 1


def runs_in_order(module: nn.Module) -> bool:
    """Whether its forward is that of `nn.Sequential`. Some subclasses have their own."""
    return class_forward(module) is nn.Sequential.forward
