"""An edited model's tensors under the names, and in the layers, that its architecture has. Widths stay as they are."""

import copy
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from workbench.base.errors import quoted
from workbench.base.formatting import counted, short_number
from workbench.base.torch_private import ConvNd, DropoutNd
from workbench.integrations.configs.building import Architecture, same_kind
from workbench.model.state.lora_layer import LoRA, adapters_of
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, is_saved, join
from workbench.saving.pretrained.obstacles import Inexpressible
from workbench.surgery import parts
from workbench.surgery.folding import is_batch_norm
from workbench.surgery.inserting import Extended
from workbench.surgery.low_rank import Factorized
from workbench.tensors.casting import arithmetic_dtype

_ZERO_IF_ABSENT = ("bias", "num_batches_tracked")


class PlainTensors:
    """`tensors` share memory with the model where they can. `modules` pairs our layers with the library's."""

    def __init__(self, ours: Architecture, built: Architecture) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.modules: dict[str, nn.Module] = {}
        self._ours, self._adapted = ours, {ours.layers[path]: wrapper for path, wrapper in ours.adapted.items()}
        self._paths = {layer: path for path, layer in ours.layers.items()}
        self._merged: set[str] = set()
        self._multiplied: dict[str, int] = {}  # the parameters that each gained
        self._unfolded: list[str] = []
        self._dropped: list[str] = []
        self._last_bias = ""
        with torch.no_grad():
            self._take(ours.layers[""], built.layers[""])
        if extra := [name for name in self.tensors if name not in built.shapes]:
            raise Inexpressible(f"The architecture has no {quoted(extra, 3)}.", extra[0])

    def notes(self) -> list[str]:
        notes = [f"Merged the adapters of {counted(len(self._merged), 'layer')}."] * bool(self._merged)
        if self._multiplied:
            gained = sum(self._multiplied.values())
            cost = f", which adds {short_number(gained)} parameters" * (gained > 0)
            notes.append(f"Multiplied the factors of {quoted(self._multiplied)} back into one weight each{cost}.")
        if self._unfolded:
            notes.append(
                f"The architecture needs the folded norms, so {quoted(self._unfolded)} are back and only add a bias. "
                "Keep them in eval mode when training."
            )
        return notes + [f"Left out the dropout in {quoted(self._dropped)}."] * bool(self._dropped)

    def _take(self, ours: Layer, theirs: Layer) -> None:
        path = theirs.path
        if is_batch_norm(theirs.module) and type(ours.module) is nn.Identity and self._last_bias:
            return self._unfold(theirs)
        chain = [ours] if _stands_for(ours.module, theirs.module) else list(self._chain(ours, path))
        if len(chain) == 1 and _stands_for(chain[0].module, theirs.module):
            ours = chain[0]
            self.modules[path], own = ours.module, self._own_tensors(ours)
            children = self._children(ours)
        elif chain and _multiplies_to(chain, theirs.module):
            own, children = self._product(chain, theirs), {}
        else:
            found = " and ".join(type(layer.module).__name__ for layer in chain or [ours])
            raise Inexpressible(f"{path!r} holds {found}, where it builds {type(theirs.module).__name__}.", path)
        for slot in filter(is_saved, theirs.tensors):
            if slot.key not in own and slot.key not in _ZERO_IF_ABSENT:
                raise Inexpressible(f"The model lacks {slot.name!r}.", slot.name)
            if slot.key not in own:
                weight = own.get("weight", slot.tensor)
                outputs = weight.shape[-1:] if kinds.is_transposed_linear(theirs.module) else weight.shape[:1]
                own[slot.key] = weight.new_zeros(outputs) if slot.key == "bias" else torch.tensor(0, device="cpu")
        self.tensors |= {join(path, key): tensor for key, tensor in own.items()}
        self._last_bias = join(path, "bias") if "bias" in own else self._last_bias
        for child in theirs.children:
            if child.name not in children:
                raise Inexpressible(f"The model lacks {child.path!r}.", child.path)
            self._take(children.pop(child.name), child)
        for name in children:
            raise Inexpressible(f"The architecture has no {join(path, name)!r}.", join(path, name))
        return None

    def _children(self, layer: Layer) -> dict[str, Layer]:
        """Past peft's wrappers, and without adapters."""
        names = (child.name for child in layer.children if not isinstance(child.module, LoRA))
        return {name: self._ours.layers[join(self._paths[layer], name)] for name in names}

    def _chain(self, layer: Layer, path: str) -> Iterator[Layer]:
        """What runs in this place, one after the other, less what does nothing in eval mode."""
        if type(layer.module) in (nn.Sequential, Factorized, Extended) and layer not in self._adapted:
            for child in self._children(layer).values():
                if isinstance(child.module, DropoutNd):
                    self._dropped.append(path)
                elif type(child.module) is not nn.Identity:
                    yield from self._chain(child, path)
        else:
            yield layer

    def _own_tensors(self, layer: Layer) -> dict[str, Tensor]:
        module = layer.module
        if layer in self._adapted:
            self._merged.add(layer.path)
            merged = _merged_by_peft(self._adapted[layer], layer.path)
            self._ours_from(merged, layer)
            layer = Tree(merged).root
        own = {slot.key: slot.tensor for slot in layer.tensors if is_saved(slot)}
        for lora in adapters_of(module).values():
            if lora.key not in own:
                raise Inexpressible(f"The weight of {layer.path!r} is computed, so LoRA cannot be merged.", layer.path)
            self._merged.add(layer.path)
            own[lora.key] = lora.updated(own[lora.key])
        return own

    def _ours_from(self, merged: nn.Module, layer: Layer) -> None:
        """peft's `modules_to_save` trains a copy of a whole module, whose children then take the place of ours."""
        for inner, each in Architecture(merged).layers.items():
            if inner:
                self._ours.layers[path := join(self._paths[layer], inner)] = each
                self._paths[each] = path

    def _product(self, chain: list[Layer], theirs: Layer) -> dict[str, Tensor]:
        factors = [self._own_tensors(layer) for layer in chain]
        first = factors[0]["weight"]
        groups, exact = getattr(chain[0].module, "groups", 1), arithmetic_dtype(first.dtype)
        weight_goi = bias_go = None
        for layer, own in zip(chain, factors, strict=True):
            factor = own["weight"].T if kinds.is_transposed_linear(layer.module) else own["weight"]
            factor_goi = factor.reshape(groups, len(factor) // groups, -1).to(first.device, exact)
            weight_goi = factor_goi if weight_goi is None else factor_goi @ weight_goi
            bias_go = None if bias_go is None else (factor_goi @ bias_go[..., None])[..., 0]
            if "bias" in own:
                bias_go = own["bias"].view(groups, -1).to(factor_goi) + (0 if bias_go is None else bias_go)
        assert weight_goi is not None
        weight = weight_goi.flatten(0, 1).to(first.dtype)
        weight = weight.unflatten(1, first.shape[1:]) if first.ndim > 2 else weight
        if len(chain) > 1:
            self._multiplied[theirs.path] = weight.numel() - sum(own["weight"].numel() for own in factors)
        product = {"weight": weight.T.contiguous() if kinds.is_transposed_linear(theirs.module) else weight}
        return product if bias_go is None else product | {"bias": bias_go.flatten().to(first.dtype)}

    def _unfold(self, norm: Layer) -> None:
        """The norm passes its input on. It takes over the bias that folding gave the layer before, if that has none."""
        bias, root = self.tensors[self._last_bias], [norm, *norm.ancestors()][-1]
        has_place = any(slot.name == self._last_bias for layer in root.walk() for slot in layer.tensors)
        shift = torch.zeros_like(bias) if has_place else self.tensors.pop(self._last_bias)
        values = {
            "weight": torch.ones_like(bias),
            "bias": torch.zeros_like(bias),
            "running_mean": -shift,
            "running_var": torch.full_like(bias, 1 - getattr(norm.module, "eps", 1e-5)),
            "num_batches_tracked": torch.tensor(0, device="cpu"),
        }
        self.tensors |= {slot.name: values[slot.key] for slot in norm.tensors if is_saved(slot)}
        self._unfolded.append(norm.path)
        self._last_bias = ""


def _stands_for(ours: nn.Module, theirs: nn.Module) -> bool:
    return same_kind(ours, theirs) or (is_batch_norm(ours) and is_batch_norm(theirs)) or same_activation(ours, theirs)


def same_activation(first: nn.Module, second: nn.Module) -> bool:
    """The libraries have classes of their own for activation functions, so those are compared by their values."""
    if any(
        each._parameters or each._buffers or each._modules or isinstance(each, DropoutNd) for each in (first, second)
    ):
        return False
    probe = torch.linspace(-12, 12, 193, device="cpu")
    try:
        values = [each.forward(probe.clone()) for each in (first, second)]
        return torch.allclose(values[0], values[1], rtol=1e-5, atol=1e-6)
    except Exception:  # it is no function of each value alone
        return False


def _multiplies_to(chain: list[Layer], theirs: nn.Module) -> bool:
    modules: list[Any] = [layer.module for layer in chain]
    if not all(map(parts.computes_plainly, modules)):
        return False
    if kinds.is_linear(theirs):
        return all(map(kinds.is_linear, modules))
    if not all(isinstance(each, ConvNd) and not each.transposed for each in (*modules, theirs)):
        return False
    return all(
        {*each.kernel_size, *each.stride} == {1} and set(each.padding) == {0} and each.groups == modules[0].groups
        for each in modules[1:]
    )


def _merged_by_peft(wrapper: Any, path: str) -> nn.Module:
    """peft merges a copy of the one layer, so every kind of adapter that it can merge is covered."""
    try:
        layer = copy.deepcopy(wrapper)
        merges = not layer.disable_adapters
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return cast(
                nn.Module, layer.unload_and_optionally_merge_module(merges, safe_merge=True, adapter_names=None)
            )
        if merges and not layer.merged:
            layer.merge(safe_merge=True)
        return cast(nn.Module, layer.get_base_layer())
    except Exception as error:
        raise Inexpressible(f"peft cannot merge the adapter of {path!r} ({error}).", path) from error
