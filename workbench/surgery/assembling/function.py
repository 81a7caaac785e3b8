"""`wb.assemble` as a plain function of a model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.assembling.edit import Assemble


def assemble(
    model: nn.Module,
    parts: Any,
    *,
    adapters: Mapping[str, Any] | None = None,
    frozen: Target | None = None,
    share: bool = False,
    inputs: Any = None,
    seed: int | None = None,
) -> nn.Module:
    """A new model that runs the parts in turn, checked on `inputs` if they are given. See `Workbench.assemble`."""
    context = ModelContext(model)
    return Assemble(parts, adapters, frozen, share, seed).resolve(context).build(context, inputs).model
