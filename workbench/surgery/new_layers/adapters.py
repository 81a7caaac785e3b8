"""Adapters: new layers with a name, for `assemble` and `insert`."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean, quoted
from workbench.surgery.new_layers import blueprints

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])
ADAPTERS: dict[str, Callable[..., nn.Module]] = {}


def register_adapter(name: str) -> Callable[[Factory], Factory]:
    """A decorator that names a module class, or a function that returns a module, for `assemble` and `insert`.

    The classes of `torch.nn`, and "ConvReg", have their names already.
    """
    if not isinstance(name, str) or not name:
        raise WorkbenchError("An adapter needs a name, as in @register_adapter('Projection').")

    def register(factory: Factory) -> Factory:
        ADAPTERS[name] = factory
        return factory

    return register


@register_adapter("ConvReg")
def conv_regressor(
    num_input_channels: int,
    num_output_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    padding: int = 0,
    uses_relu: bool = True,
) -> nn.Module:
    """The regressor of FitNets: conv, BatchNorm and ReLU. Its options and keys are the ones that torchdistill uses."""
    conv = nn.Conv2d(num_input_channels, num_output_channels, kernel_size, stride, padding)
    layers = OrderedDict[str, nn.Module](conv=conv, bn=nn.BatchNorm2d(num_output_channels))
    return nn.Sequential(layers | {"relu": nn.ReLU()} if uses_relu else layers)


def make_adapter(name: object, options: Mapping[str, Any]) -> nn.Module:
    """The adapter registered under a name, here or with torchdistill, or the `torch.nn` layer of that name."""
    theirs = getattr(sys.modules.get("torchdistill.models.registry"), "ADAPTATION_MODULE_DICT", {})
    registered = {**theirs, **ADAPTERS}
    if not isinstance(name, str) or name not in (*registered, *blueprints.layer_classes()):
        nearest = did_you_mean(str(name), [*registered, *blueprints.layer_classes()])
        raise WorkbenchError(
            f"No adapter is named {name!r}.{nearest} There are the layers of torch.nn and {quoted(registered, 10)}; "
            "add your own with register_adapter."
        )
    if not isinstance(options, Mapping):
        raise WorkbenchError(f"The options of the adapter {name!r} must be a dict, but they are {options!r}.")
    if name not in registered:
        return blueprints.build({"layer": name, "arguments": dict(options)})
    return called(registered[name], f"The adapter {name!r}", **options)


def called(factory: Callable[..., Any], who: str, /, *args: Any, **options: Any) -> nn.Module:
    try:
        made = factory(*args, **options)
    except Exception as error:
        raise WorkbenchError(f"{who} raised {describe_error(error)}.") from error
    if not isinstance(made, nn.Module):
        raise WorkbenchError(f"{who} gave a {type(made).__name__}, not a module.")
    return made
