"""The record of one model's runs: the ledger, and where in the model each thing happened."""

from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import nn

from workbench.analysis.channels.tracing.fields import Field
from workbench.analysis.channels.tracing.ledger import Ledger


class SizeDependence(IntEnum):
    """How likely an operator is to depend on a size that is hard-coded, or held in an attribute."""

    NONE = 0
    RESHAPE = 1
    SPLIT = 2


@dataclass(slots=True)
class Event:
    """Fields that a module's own code handled."""

    position: int  # how many watched calls had begun by then
    size_dependence: SizeDependence
    fields: list[Field]
    shape: tuple[int, ...]
    sealed: bool  # it passed between the layers of a Sequential, out of the reach of that code


@dataclass(slots=True)
class ModuleCall:
    module: nn.Module
    inputs: list[list[Field]]  # the fields of each tensor
    outputs: list[list[Field]] = field(default_factory=list)


@dataclass
class ForwardPass:
    """One run, in eval or in training mode."""

    training: bool
    calls: list[ModuleCall] = field(default_factory=list)
    events: dict[nn.Module, list[Event]] = field(default_factory=dict)
    costs: list[tuple[int, list[Field]]] = field(default_factory=list)
    mixed: dict[nn.Module, list[list[Field]]] = field(default_factory=dict)  # for each mixing operator, in order
    operators: list[str] = field(default_factory=list)
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)


@dataclass
class ChannelTrace:
    ledger: Ledger = field(default_factory=Ledger)
    passes: list[ForwardPass] = field(default_factory=list)  # eval first; training only if it ran differently
    used: dict[str, int] = field(default_factory=dict)  # the tensors that were read, with the order of first use
    overwritten: set[str] = field(default_factory=set)  # parameters that the model's own code writes to
    dtypes: set[torch.dtype] = field(default_factory=set)
    training_error: str = ""
