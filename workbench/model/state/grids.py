"""Grids that keep quantized weights on their values, and the hook that rounds a layer's input to int8.

The model always runs on the rounded weights, so their gradient is the straight-through one. What a step adds below the
grid's resolution is kept in the optimizer's state and counts towards the next: the two add up to the latent weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.model.state.grid import DITHER, Grid
from workbench.model.state.lora_layer import LoRA, adapters_of
from workbench.model.state.parameter_constraints import ParameterConstraint
from workbench.model.structure import kinds
from workbench.tensors.chunks import has_values
from workbench.tensors.shards import is_sharded, local, local_part

HOOK = "workbench_int8_inputs"  # its key among the layer's forward pre-hooks
REMAINDER = "grid_remainder"  # its key in an optimizer's state. It counts in steps of the grid.


def round_activations(inputs: Tensor, axes: Sequence[int]) -> Tensor:
    """Dynamic symmetric int8, as in compressed-tensors and vLLM, with a straight-through gradient.

    The values along `axes` share a scale.
    """
    if inputs.is_nested:  # as nn.TransformerEncoder makes of padded batches
        return torch.nested.as_nested_tensor([round_activations(each, axes) for each in inputs.unbind()])
    if not inputs.numel():
        return inputs
    values = inputs.detach().float()
    scale = (values.abs().amax(tuple(axes), keepdim=True) / 127.5).clamp_min(torch.finfo(torch.float32).tiny)
    rounded = ((values / scale).round().clamp(-128, 127) * scale).to(inputs.dtype)
    return rounded + (inputs - inputs.detach()) if inputs.requires_grad else rounded


def round_input(layer: Any, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook, which pickled models name. Each token has a scale, or for a conv each sample."""
    axes = tuple(range(-1 - len(layer.kernel_size), 0)) if kinds.is_conv(layer) else (-1,)
    if args:
        return (round_activations(args[0], axes), *args[1:]), kwargs
    key = next(iter(kwargs))
    return args, {**kwargs, key: round_activations(kwargs[key], axes)}


def stop_rounding(module: nn.Module, state: dict[str, Any]) -> None:
    """In this copy of the module's attributes, neither its input nor LoRA's update is rounded."""
    if HOOK in state.get("_forward_pre_hooks", ()):
        del state["_forward_pre_hooks"][HOOK]
    if isinstance(module, LoRA):
        state["grid"] = None


class Grids(ParameterConstraint[Grid]):
    name = "grids"
    noun = "grid"
    when_stripped = (
        "The weights keep their rounded values, but are ordinary floats again, in training and at hand-off. "
        "No layer's input is rounded."
    )
    when_settled = (
        "The new values of {owners} were off the grid, so they were rounded again. Quantize last to lose less."
    )
    restricts_values = True
    goes_first = True  # it keeps zeros and frozen rows as they are, but only if they are put back after it
    survives_averaging = False

    def fits(self, value: Grid, owner: Tensor) -> bool:
        return value.shape == owner.shape and owner.is_floating_point()

    def cut(self, value: Grid, kept: Mapping[int, Tensor]) -> Grid:
        return value.cut(kept)

    def grown(self, value: Grid, shape: torch.Size) -> Grid:
        """New entries borrow the scales of the last."""
        sizes = enumerate(zip(value.shape, shape, strict=True))
        return value.cut({axis: torch.arange(new, device="cpu").clamp_max(old - 1) for axis, (old, new) in sizes})

    def reshaped(self, value: Grid, shape: torch.Size) -> Grid | None:
        return self.grown(value, shape) if len(shape) == len(value.shape) else None

    def settled(self, value: Grid, tensor: Tensor) -> tuple[Grid, Tensor] | None:
        if is_sharded(tensor) or not has_values(tensor) or not tensor.numel() or value.holds(tensor):
            return None
        grid = value.refitted(tensor)
        return grid, grid.rounded(tensor)

    def encode(self, value: Grid) -> Tensor:
        return value.encoded

    def decode(self, stored: Tensor, owner: Tensor) -> Grid | None:
        return Grid.decode(stored, owner.shape)

    def put(self, module: nn.Module, values: Mapping[str, Grid]) -> None:
        super().put(module, values)
        for lora in adapters_of(module).values():
            if lora.rounds:
                lora.grid = values.get(lora.key)
        module._forward_pre_hooks.pop(HOOK, None)  # type: ignore[call-overload]
        module._forward_pre_hooks_with_kwargs.pop(HOOK, None)  # type: ignore[call-overload]
        if (grid := values.get("weight")) is not None and grid.scheme.activations and kinds.is_quantizable(module):
            module._forward_pre_hooks[HOOK] = round_input  # type: ignore[index]
            module._forward_pre_hooks_with_kwargs[HOOK] = True  # type: ignore[index]

    def project(self, tensors: Sequence[Tensor], values: Sequence[Grid]) -> None:
        for tensor, grid in zip(tensors, values, strict=True):
            local(tensor).detach().copy_(grid.rounded(tensor))

    def after_step(self, optimizer: Optimizer) -> None:
        for parameter, grid in zip(*self.stepped_by(optimizer), strict=True):
            if parameter.grad is not None:  # the optimizer has then made its own state, which it does only if empty
                _carry(parameter, grid, optimizer.state[parameter])


GRIDS = Grids()


def _carry(parameter: Tensor, grid: Grid, state: dict[str, Any]) -> None:
    if REMAINDER not in state or state[REMAINDER].shape != parameter.shape:
        state[REMAINDER] = torch.empty_like(parameter.detach())
        # From the middle of their steps, all weights would stand still at first, and then jump together and overshoot.
        generator = torch.Generator().manual_seed(0)  # the same on every rank
        draws = torch.rand(parameter.shape, generator=generator, dtype=torch.float32, device="cpu")
        local(state[REMAINDER]).copy_(local_part(draws.sub_(0.5).mul_(DITHER), parameter))
    weight, remainder, scales = local(parameter).detach(), local(state[REMAINDER]), grid.spread(grid.scales, parameter)
    latent = weight.float().addcmul(remainder, scales)
    if weight.itemsize < 4:  # its values are a little off the grid's points, which is no part of the step
        points = grid.nearest(parameter, weight)
        latent += points - points.to(weight.dtype)
    points = grid.nearest(parameter, latent)
    weight.copy_(points)
    # Clamped, so that a weight at the end of its range can come back as soon as its gradient turns.
    remainder.copy_(latent.sub_(points).div_(scales).clamp_(-0.5, 0.5))
