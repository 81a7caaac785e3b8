"""Pretrained weights in one call: into a model that exists, or into one that is built for them."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from workbench.checkpoints.downloads import Unreachable
from workbench.checkpoints.load import load, use_own_loader
from workbench.checkpoints.load_report import LoadReport
from workbench.checkpoints.pretrained_config import CONFIG_KEYS, Config, locations, resolve_config
from workbench.checkpoints.rules import as_patterns
from workbench.errors import WorkbenchError, describe_error, did_you_mean
from workbench.surgery.heads import find_heads
from workbench.surgery.tree import Tree, is_within

# For each thing that a config knows, the names that constructors give it. The first is timm's.
_ARGUMENT_NAMES = {
    "num_classes": ("num_classes", "num_labels", "n_classes"),
    "in_chans": ("in_chans", "in_channels", "num_channels", "input_channels"),
    "img_size": ("img_size", "image_size"),
    "global_pool": ("global_pool",),
}


def load_pretrained(
    model: nn.Module,
    source_or_config: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    configs: Mapping[str, Any] | None = None,
    **options: Any,
) -> LoadReport:
    """Fetch pretrained weights, adapt them to the model and load them, all or nothing.

    `source_or_config` is anything that `open_checkpoint` takes, a timm-style config, or a tag from `configs` or timm.
    It defaults to the model's `pretrained_cfg`. A keyword that is a key of a config overrides it, as does `overrides`.
    The other keywords are those of `wb.load`.
    """
    tree = Tree(model)
    own = getattr(tree.root.module, "pretrained_cfg", None)
    changes = dict(overrides or {}) | {key: options.pop(key) for key in CONFIG_KEYS if key in options}
    architecture = own.get("architecture") if isinstance(own, Mapping) else None
    config = resolve_config(own if source_or_config is None else source_or_config, changes, architecture, configs)
    options = _load_options(config, changes, tree) | options
    first, *mirrors = locations(config)
    try:
        return load(model, first, **options)
    except Unreachable as error:
        if not mirrors or changes.get("url") or options.get("load_fn"):
            raise
        options["sha256"] = None  # the mirror's file is in another format
        report = load(model, mirrors[0], **options)
        report.notes.append(f"These weights came from the hub instead of the config's URL. {error}")
        return report


def _load_options(config: Config, changes: Mapping[str, Any], tree: Tree) -> dict[str, Any]:
    options = {key: config[key] for key in ("label_offset", "input_size", "sha256") if config.get(key)}
    for role in ("first_conv", "classifier"):
        paths = as_patterns(config.get(role))
        # A config may name a head that this model was built without. A name that the caller typed has to exist.
        options[role] = [path for path in paths if path in tree.layers or role in changes] or None
    custom = config.get("custom_load")
    if callable(custom):
        options["load_fn"] = custom
    elif custom and hasattr(tree.root.module, "load_pretrained"):
        on_hub = str(locations(config)[0]).startswith("hf://")
        if custom == "hf" or not on_hub:  # timm's copies on the hub are already converted
            options["load_fn"] = use_own_loader
    return options


def build_model(
    constructor: Callable[..., nn.Module],
    config: Any,
    *,
    pretrained: bool = True,
    overrides: Mapping[str, Any] | None = None,
    configs: Mapping[str, Any] | None = None,
    load_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> nn.Module:
    """Call `constructor` with the config's class count, channels and image size, and load the config's weights.

    `arguments` go to the constructor and win over the config. `load_options` are keywords of `wb.load`, such as
    `filter_fn`. The model gets the config as `pretrained_cfg`. It warns if more than a head is left as it was built.
    """
    resolved = resolve_config(config, overrides or {}, getattr(constructor, "__name__", None), configs)
    model = _construct(constructor, resolved, arguments)
    description = {key: value for key, value in resolved.items() if key != "state_dict" and not callable(value)}
    vars(model)["pretrained_cfg"] = description
    if pretrained:
        given = next((arguments[name] for name in _ARGUMENT_NAMES["in_chans"] if name in arguments), None)
        report = load_pretrained(model, resolved, **{"in_chans": given, **(load_options or {})})
        heads = [*as_patterns(resolved.get("classifier")), *(head.path for head in find_heads(Tree(model)))]
        if any(not any(is_within(name, head) for head in heads) for name in report.skipped + report.missing):
            warnings.warn(repr(report), stacklevel=2)
    return model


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
