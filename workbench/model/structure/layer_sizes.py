"""The size fields of PyTorch's own layers, worked out from the shapes of their tensors."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

from torch import Tensor, nn

from workbench.base.torch_private import ConvNd, NormBase, registered
from workbench.model.structure.tree import class_forward, own_tensors
from workbench.tensors.chunks import Shape

ShapeOf = Callable[[Tensor], Shape]
_SIZED_WITHOUT_WEIGHTS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Unflatten, NormBase)


def has_stock_forward(module: nn.Module) -> bool:
    return str(getattr(class_forward(module), "__module__", "")).startswith("torch.nn.")


def is_watched(module: nn.Module) -> bool:
    """Whether a check compares this module's inputs and outputs. The rest are too simple to go wrong."""
    if not has_stock_forward(module):
        return True
    if isinstance(module, nn.Sequential):
        return False
    tensors = own_tensors(module)
    if tensors:
        return any(tensor.ndim > 1 for tensor in tensors)
    return bool(module._modules) or isinstance(module, _SIZED_WITHOUT_WEIGHTS)


def stored(module: nn.Module, name: str) -> Tensor | None:
    """The parameter or buffer that has the shape of `module.name`, looking behind weight norm and the like."""
    for key in (name, f"{name}_orig", f"{name}_v"):
        for tensors in (module._parameters, module._buffers):
            if (found := registered(tensors, key)) is not None:
                return found
    parametrizations = registered(module._modules, "parametrizations")
    if isinstance(parametrizations, nn.ModuleDict) and name in parametrizations:
        return max(parametrizations[name].parameters(recurse=False), key=Tensor.numel, default=None)
    return None


def shapes_after(tensors: Mapping[str, Tensor], kept: Mapping[str, Mapping[int, Sized]]) -> ShapeOf:
    """A function that gives the shape that each tensor will have once only the `kept` indices are left."""
    by_identity = {id(tensors[name]): axes for name, axes in kept.items()}

    def shape_of(tensor: Tensor) -> Shape:
        axes = by_identity.get(id(tensor), {})
        return tuple(len(axes[dim]) if dim in axes else size for dim, size in enumerate(tensor.shape))

    return shape_of


def layer_sizes(module: nn.Module, shape_of: ShapeOf) -> dict[str, Any]:
    """Every size field of a `torch.nn` layer, as it must be once each tensor has the shape that `shape_of` gives.

    A subclass may keep its weights in another layout. A field that their present shapes do not explain is left out.
    """
    try:
        present, sizes = _read_sizes(module, lambda tensor: tuple(tensor.shape)), _read_sizes(module, shape_of)
    except (IndexError, ValueError):  # a weight is missing, or has other axes
        return {}
    stock = has_stock_forward(module)
    return {name: size for name, size in sizes.items() if stock or getattr(module, name, None) == present[name]}


def _read_sizes(module: nn.Module, shape_of: ShapeOf) -> dict[str, Any]:
    def shape(name: str, owner: nn.Module = module) -> Shape:
        tensor = stored(owner, name)
        return () if tensor is None else shape_of(tensor)

    weight = shape("weight")
    if isinstance(module, nn.MultiheadAttention):
        width, inner = shape("weight", module.out_proj)
        keys, values = (shape(f"{side}_proj_weight") or shape("in_proj_weight") for side in "kv")
        return {"embed_dim": width, "num_heads": inner // module.head_dim, "kdim": keys[1], "vdim": values[1]}
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        suffix = "_l0" if isinstance(module, nn.RNNBase) else ""
        inputs, hidden, projection = (shape(f"weight_{part}{suffix}") for part in ("ih", "hh", "hr"))
        sizes = {"input_size": inputs[1], "hidden_size": (projection or hidden)[1]}
        return sizes | ({"proj_size": projection[0]} if projection else {})
    if isinstance(module, NormBase):
        vector = weight or shape("running_mean")
        return {"num_features": vector[0]} if vector else {}
    if not weight:
        return {}
    if isinstance(module, nn.Linear):
        return {"out_features": weight[0], "in_features": weight[1]}
    if isinstance(module, ConvNd):
        return _convolution_sizes(module, weight)
    if isinstance(module, nn.Bilinear):
        return {"out_features": weight[0], "in1_features": weight[1], "in2_features": weight[2]}
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return {"normalized_shape": weight}
    if isinstance(module, nn.GroupNorm):
        one_each = module.num_groups == module.num_channels > 1
        return {"num_channels": weight[0], "num_groups": weight[0] if one_each else module.num_groups}
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return {"num_embeddings": weight[0], "embedding_dim": weight[1]}
    if isinstance(module, nn.PReLU):
        return {"num_parameters": weight[0]}
    return {}


def _convolution_sizes(conv: ConvNd, weight: Shape) -> dict[str, Any]:
    whole, shared = ("in_channels", "out_channels") if conv.transposed else ("out_channels", "in_channels")
    groups = conv.groups
    if cuts_whole_groups(groups, conv.in_channels, conv.out_channels):
        groups = max(1, weight[0] * groups // getattr(conv, whole))
    return {whole: weight[0], shared: weight[1] * groups, "groups": groups}


def needs_drop_in(module: nn.Module, shape_of: ShapeOf) -> bool:
    """Whether PyTorch's attention would be left with heads that do not add up to its width."""
    if type(module) is not nn.MultiheadAttention:
        return False
    output, query = stored(module.out_proj, "weight"), stored(module, "in_proj_weight")
    query = stored(module, "q_proj_weight") if query is None else query
    return output is not None and query is not None and len({*shape_of(output), shape_of(query)[1]}) > 1


def cuts_whole_groups(groups: int, inputs: int, outputs: int) -> bool:
    """Whether a convolution loses whole groups, as a depthwise one does, or as many channels from each group."""
    return groups > 1 and groups in (inputs, outputs)
