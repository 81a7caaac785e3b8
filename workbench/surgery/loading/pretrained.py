"""Pretrained weights in one call."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.checkpoints.downloads import Unreachable
from workbench.checkpoints.rules import as_patterns
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.edit import load, use_own_loader
from workbench.surgery.loading.pretrained_config import CONFIG_KEYS, Config, locations, resolve_config
from workbench.surgery.loading.report import LoadReport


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
