"""Building a model for a pretrained config, and loading it."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean
from workbench.model.running.context import ModelContext
from workbench.model.running.trace import RunError
from workbench.surgery.loading.pretrained import load_pretrained
from workbench.surgery.loading.pretrained_config import Config, resolve_config

# For each thing that a config knows, the names that constructors give it. The first is timm's.
_ARGUMENT_NAMES = {
    "num_classes": ("num_classes", "num_labels", "n_classes"),
    "in_chans": ("in_chans", "in_channels", "num_channels", "input_channels"),
    "img_size": ("img_size", "image_size"),
    "global_pool": ("global_pool",),
}
_USUAL_INPUT = (3, 224, 224)  # timm's default
_ABOUT_THE_HEAD = ("num_classes", "classifier", "global_pool", "label_offset")


def build_model(
    constructor: Callable[..., nn.Module],
    config: Any,
    *,
    pretrained: bool = True,
    overrides: Mapping[str, Any] | None = None,
    configs: Mapping[str, Any] | None = None,
    load_options: Mapping[str, Any] | None = None,
    shape_file: Any = None,
    features_only: bool = False,
    out_indices: Any = None,
    inputs: Any = None,
    **arguments: Any,
) -> nn.Module:
    """Call `constructor` with the config's class count, channels and image size, and load the config's weights.

    `arguments` go to the constructor and win over the config. `load_options` are keywords of `wb.load`, such as
    `filter_fn`. The model gets the config as `pretrained_cfg`. It warns and refuses as `load_pretrained` does.

    `shape_file` narrows the model first, as `resize_to` does. `features_only=True` returns what `wb.features` would,
    for the stages or layers in `out_indices`. Both run the model on `inputs`, or on an image of the config's size.
    """
    # These two packages import this one.
    from workbench.surgery.assembling.features import build_features
    from workbench.surgery.slimming.resizing import resize_to

    if out_indices is not None and not features_only:
        raise WorkbenchError("out_indices picks the outputs of a feature extractor. Pass features_only=True with it.")
    resolved = resolve_config(config, overrides or {}, getattr(constructor, "__name__", None), configs)
    model = _construct(constructor, resolved, arguments)
    description = {key: value for key, value in resolved.items() if key != "state_dict" and not callable(value)}
    vars(model)["pretrained_cfg"] = description
    if inputs is None and (shape_file is not None or features_only):
        inputs = _example_image(model, resolved, arguments)
    if shape_file is not None:
        resize_to(model, shape_file, inputs)
    if pretrained:
        load_pretrained(model, resolved, **{"in_chans": _given("in_chans", arguments), **(load_options or {})})
    if not features_only:
        return model
    features = build_features(ModelContext(model, inputs), out_indices, as_dict=False, share=True)
    vars(features)["pretrained_cfg"] = {key: value for key, value in description.items() if key not in _ABOUT_THE_HEAD}
    return features


def _given(meaning: str, arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in _ARGUMENT_NAMES[meaning] if name in arguments), None)


def _example_image(model: nn.Module, config: Config, arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """None if the model takes something else."""
    first = next((parameter for parameter in model.parameters() if parameter.is_floating_point()), None)
    if first is None:
        return None
    channels, *size = config.get("input_size") or _USUAL_INPUT
    size = _given("img_size", arguments) or size
    shape = (1, _given("in_chans", arguments) or channels, *((size, size) if isinstance(size, int) else size))
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(first)
    try:
        ModelContext(model, image).trace()
    except RunError:
        return None
    return image


def _config_arguments(config: Config, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    size = config.get("input_size")
    if size is not None and (not isinstance(size, list | tuple) or len(size) != 3):
        raise WorkbenchError(f"input_size must be (channels, height, width), but it is {size!r}.")
    size_names = [name for name in _ARGUMENT_NAMES["img_size"] if name in parameters]
    needs_size = config.get("fixed_input_size") or any(
        parameters[n].default is inspect.Parameter.empty for n in size_names
    )
    values = {
        "num_classes": count if isinstance(count := config.get("num_classes"), int) and count >= 0 else None,
        "in_chans": size[0] if size else None,
        "img_size": tuple(size[1:]) if size and needs_size else None,
        "global_pool": config.get("global_pool"),
    }
    if size and needs_size and size[1] == size[2] and size_names == ["image_size"]:
        values["img_size"] = size[1]  # under that name, torchvision's, it is one number
    return {meaning: value for meaning, value in values.items() if value is not None}


def _construct(constructor: Callable[..., nn.Module], config: Config, arguments: dict[str, Any]) -> nn.Module:
    if not callable(constructor) or isinstance(constructor, nn.Module):
        raise WorkbenchError(
            "build_model needs a class or a function that makes a model. For a model, use load_pretrained."
        )
    parameters = inspect.signature(constructor).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    defaults = {}
    for meaning, value in _config_arguments(config, parameters).items():
        names = _ARGUMENT_NAMES[meaning]
        name = next((name for name in names if name in parameters), meaning if takes_any else None)
        if name is not None and not any(other in arguments for other in names):
            defaults[name] = value
    while True:
        try:
            model = constructor(**defaults, **arguments)
        except Exception as error:
            # A constructor with **kwargs shows only by failing that it passes them to one that lacks the name.
            refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if refused and defaults.pop(refused[1], None) is not None:
                continue
            hint = did_you_mean(refused[1], parameters) if refused else ""
            raise WorkbenchError(
                f"Building the model with {defaults | arguments} failed ({describe_error(error)}).{hint}"
            ) from error
        if not isinstance(model, nn.Module):
            raise WorkbenchError(f"The constructor returned {type(model).__name__}. It must return a torch.nn.Module.")
        return model
