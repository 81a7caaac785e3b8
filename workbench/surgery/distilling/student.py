"""The student: trainable copies of a model's weights, with their optimizer. The model itself is not touched."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.running.renumbering import numbering_of
from workbench.model.running.snapshot import Snapshot
from workbench.model.state.parameter_constraints import Holder, parameter_constraints
from workbench.model.structure import kinds
from workbench.model.structure.tree import Tree
from workbench.surgery.rates.groups import build_groups
from workbench.tensors.casting import widened
from workbench.tensors.ranks import average_over_ranks, from_all_ranks

_RATE, _ADAPTER_FACTOR, _LARGE_LOSS = 0.1, 5, 0.25
_BETAS, _CLIP = (0.9, 0.99), 1.0
_BUCKET = 1 << 24  # values in one all-reduce
_ADAMW_OPTIONS = ("lr", "weight_decay", "betas", "eps", "amsgrad")


class Student:
    """`snapshot` runs on the copies. Those in half precision have float32 masters, which the optimizer steps."""

    def __init__(self, context: ModelContext, *, across_ranks: bool) -> None:
        self.tree, self.snapshot, self._across_ranks = context.tree(), Snapshot(context.model), across_ranks
        runnable = {id(each) for each in self.snapshot.owners.values()}  # not those of TorchScript
        self._groups = [group for group in build_groups(self.tree, context.rates) if group.lr]
        self.numbering = numbering_of(context)
        self._base = base_rate(context)
        self.parameters = {n: p for group in self._groups for n, p in group.parameters.items() if id(p) in runnable}
        if not self.parameters:
            raise WorkbenchError("Nothing in the model is trainable, so it cannot learn. Unfreeze it, or add LoRA.")
        self.copies = {name: self.snapshot.unshare(each).requires_grad_() for name, each in self.parameters.items()}
        self._masters = {
            name: copy if copy.dtype not in (torch.float16, torch.bfloat16) else nn.Parameter(widened(copy.detach()))
            for name, copy in self.copies.items()
        }
        self._holders = list(self._constraints())  # they act for as long as they are alive
        has_halves = any(each.dtype == torch.float16 for each in self.copies.values())
        self._loss_scale = 1024.0 if has_halves else 1.0
        if across_ranks:
            self._start_from_rank_zero()

    def _constraints(self) -> Iterator[Holder[Any]]:
        for kind in parameter_constraints():
            found = ((name, kind.of(self.tree, each)) for name, each in self.parameters.items())
            if values := {name: value for name, value in found if value is not None}:
                yield Holder({"parameters": self._masters, kind.name: values})

    def _start_from_rank_zero(self) -> None:
        """As DistributedDataParallel does when it wraps."""
        shapes = from_all_ranks({name: each.shape for name, each in self._masters.items()})
        if any(each != shapes[0] for each in shapes):
            raise WorkbenchError("The ranks differ in their trainable weights. Give every rank the same edits.")
        for master in self._masters.values():
            torch.distributed.broadcast(master.detach(), 0)
        self._round()

    def default_rate(self, loss: float) -> float:
        """Adam moves each weight by about the rate. It grows with their size and the loss, and falls with width."""
        matrices = _matrices(self.tree)
        trained = [name for name in matrices if name in self.parameters]
        adapters = [name for name in trained if "lora" in name.lower()]
        sizes = [_size_over_root_width(matrices[name]) for name in matrices if name not in adapters]
        rate = _RATE * statistics.median([size for size in sizes if size > 0] or [0.01])
        rate *= _ADAPTER_FACTOR if 2 * len(adapters) > len(trained) else 1
        rate = from_all_ranks(rate)[0] if self._across_ranks else rate
        return float(f"{rate * min(1, math.sqrt(loss / _LARGE_LOSS)):.2g}")

    def start(self, rate: float) -> None:
        """AdamW on the user's groups, which keep their ratios."""
        groups = []
        for group in self._groups:
            settings = {key: value for key, value in group.settings.items() if key in _ADAMW_OPTIONS}
            settings["lr"] = group.lr * rate / self._base
            if members := [self._masters[name] for name in group.parameters if name in self._masters]:
                groups.append({**settings, "params": members, "peak": settings["lr"]})
        fused = all(each.device.type in ("cpu", "cuda") and each.is_floating_point() for each in self._masters.values())
        self._optimizer = torch.optim.AdamW(groups, betas=_BETAS, fused=fused or None)

    def backward(self, loss: Tensor) -> None:
        """The gradients wait here for `step`, since `observing` takes back those that it finds on weights."""
        if not loss.requires_grad:
            raise WorkbenchError("No trainable weight has an effect on the model's output. Unfreeze one that has.")
        self._gradients = torch.autograd.grad(loss * self._loss_scale, list(self.copies.values()), allow_unused=True)

    def _hand_over_gradients(self) -> None:
        gradients, self._gradients, seen = self._gradients, (), set()  # autograd may give two weights one tensor
        for master, gradient in zip(self._masters.values(), gradients, strict=True):
            if gradient is not None:  # the fused step needs the layout of the weight
                fits = not gradient.is_sparse and (gradient.dtype, gradient.stride()) == (master.dtype, master.stride())
                is_own = fits and gradient.data_ptr() not in seen
                master.grad = gradient if is_own else torch.empty_like(master).copy_(gradient.to_dense())
                seen.add(master.grad.data_ptr())

    def step(self, share: float) -> bool:
        """At this share of the peak rate. False, with no step, if the gradient is not finite."""
        self._hand_over_gradients()
        if self._across_ranks:
            self._average_gradients()
        gradients = [each.grad for each in self._masters.values() if each.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) / self._loss_scale
        can_go_on = math.isfinite(norm) or self._loss_scale > 1
        if math.isfinite(norm):
            if (factor := _CLIP / max(norm, _CLIP) / self._loss_scale) != 1:
                for gradient in gradients:
                    gradient.mul_(factor)
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak"] * share
            self._optimizer.step()
            self._round()
        else:
            self._loss_scale = max(1.0, self._loss_scale / 4)
        self._optimizer.zero_grad()
        return can_go_on

    def _average_gradients(self) -> None:
        """A weight that this rank did not use, such as an expert's, may have been used by another."""
        masters = list(self._masters.values())
        used = average_over_ranks(torch.tensor([each.grad is not None for each in masters], device="cpu")).tolist()
        buckets: dict[object, list[Tensor]] = {}
        size = 0
        for master in (each for each, share in zip(masters, used, strict=True) if share):
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            size += master.numel()
            buckets.setdefault((size // _BUCKET, master.device, master.dtype), []).append(master.grad)
        for bucket in buckets.values():
            mean = average_over_ranks(torch.cat([each.flatten() for each in bucket]))
            for gradient, part in zip(bucket, mean.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(part.view(gradient.shape))

    def _round(self) -> None:
        for name, copy in self.copies.items():
            if copy is not self._masters[name]:
                copy.detach().copy_(self._masters[name].detach())


def base_rate(context: ModelContext) -> float:
    """That of the rate plan. If only groups that were picked by hand have a rate, the highest of those."""
    return context.rates.lr or max((group.lr for group in build_groups(context.tree(), context.rates)), default=0.0)


def _matrices(tree: Tree) -> dict[str, Tensor]:
    found = {name: each for name, each in tree.parameters.items() if each.ndim > 1 and each.is_floating_point()}
    return {name: each for name, each in found.items() if not kinds.is_embedding(tree.tensors[name].module)}


def _size_over_root_width(matrix: Tensor) -> float:
    """The root mean square of the weights, over the root of the side that a square matrix of them would have."""
    sample = widened(matrix.detach()[:: max(1, len(matrix) // 64)])
    return float(sample.square().mean().sqrt() / max(1, matrix.numel()) ** 0.25) if matrix.numel() else 0.0
