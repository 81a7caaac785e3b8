"""Asking an optimizer what it can take, by stepping another of its class on a stand-in parameter."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.model.structure.tree import Slot


def fresh_state(
    optimizer: Optimizer, group: Mapping[str, Any], shape: Sequence[int], dtype: torch.dtype, *, sparse: bool = False
) -> dict[str, Any] | None:
    """The state of such a parameter after a first step in this group, or None if the optimizer fails on it."""
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    options |= {key: False for key in ("fused", "capturable") if options.get(key)}  # both depend on the device
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parameter = nn.Parameter(torch.ones(tuple(shape), dtype=dtype, device="cpu"))
        parameter.grad = torch.randn_like(parameter).to_sparse(1) if sparse else torch.randn_like(parameter)
        try:
            twin = type(optimizer)([{**options, "params": [parameter]}])  # type: ignore[call-arg]
            twin.step()
        except Exception:  # the failure is the answer
            return None
    state: dict[str, Any] = twin.state[parameter]
    return state


class Admission:
    """Which parameters an optimizer can take. Muon takes only matrices, and SparseAdam only sparse gradients."""

    def __init__(self, optimizer: Optimizer, members: Sequence[Slot]) -> None:
        self._optimizer = optimizer
        self._known = {_sort_of(slot) for slot in members}
        self._steps = functools.cache(self._try)

    def takes(self, slot: Slot) -> bool:
        """True also if the optimizer cannot be probed, which shows in a failure on what it has already."""
        sort = _sort_of(slot)
        return sort in self._known or self._steps(sort) or not any(map(self._steps, self._known))

    def _try(self, sort: tuple[int, bool, bool]) -> bool:
        ndim, is_complex, sparse = sort
        dtype = torch.complex64 if is_complex else torch.float32
        return (
            fresh_state(self._optimizer, self._optimizer.param_groups[0], (2,) * ndim, dtype, sparse=sparse) is not None
        )


def _sort_of(slot: Slot) -> tuple[int, bool, bool]:
    tensor: Tensor = slot.tensor
    return (
        tensor.ndim,
        tensor.is_complex(),
        isinstance(slot.module, nn.Embedding | nn.EmbeddingBag) and slot.module.sparse,
    )
