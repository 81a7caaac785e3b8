"""Pretrained weights in one call."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.base.formatting import percent
from workbench.checkpoints.downloads import Unreachable
from workbench.checkpoints.rules import as_patterns
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import perform_once
from workbench.surgery.loading.edit import Load, use_own_loader
from workbench.surgery.loading.places import Place
from workbench.surgery.loading.plan import LoadPlan
from workbench.surgery.loading.pretrained_config import CONFIG_KEYS, Config, locations, resolve_config
from workbench.surgery.loading.report import LoadReport, problems_text


@dataclasses.dataclass(frozen=True, eq=False)
class _PretrainedLoad(Load):
    """Its callers seldom read the report, so a model that stays mostly random is an error."""

    min_share: float = 0.5

    def _require_enough(self, plan: LoadPlan, places: Mapping[str, Place], origin: str, report: LoadReport) -> None:
        super()._require_enough(plan, places, origin, report)
        body = {name: place for name, place in places.items() if not place.is_head}
        report._unfilled_body = [name for name in report.skipped + report.missing if name in body]
        if report._unfilled_body and (share := max(plan.share(body), report.share)) < self.min_share:
            raise WorkbenchError(
                f"'{origin}' fills only {percent(share, 1)} of the model's parameters, so nothing was loaded. "
                f"{problems_text(plan)} If that is intended, pass min_share=0."
            )


def load_pretrained(
    model: nn.Module,
    source_or_config: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    configs: Mapping[str, Any] | None = None,
    min_share: float = 0.5,
    **options: Any,
) -> LoadReport:
    """Fetch pretrained weights, adapt them to the model and load them, all or nothing.

    `source_or_config` is anything that `open_checkpoint` takes, a timm-style config, or a tag from `configs` or timm.
    It defaults to the model's `pretrained_cfg`. A keyword that is a key of a config overrides it, as does `overrides`.
    The other keywords are those of `wb.load`. Heads aside, it refuses to fill less than `min_share` of the parameters,
    and warns if it fills less than all.
    """
    dry_run = options.pop("dry_run", False)
    options["min_share"] = arguments.share("min_share", min_share)

    def load(source: Any) -> LoadReport:
        report = perform_once(_PretrainedLoad.of(source, **options), model, dry_run=dry_run)
        assert isinstance(report, LoadReport)
        if report._unfilled_body and min_share:
            warnings.warn(repr(report), stacklevel=3)
        return report

    tree = Tree(model)
    own = getattr(tree.root.module, "pretrained_cfg", None)
    changes = dict(overrides or {}) | {key: options.pop(key) for key in CONFIG_KEYS if key in options}
    architecture = own.get("architecture") if isinstance(own, Mapping) else None
    config = resolve_config(own if source_or_config is None else source_or_config, changes, architecture, configs)
    options = _load_options(config, changes, tree) | options
    first, *mirrors = locations(config)
    try:
        return load(first)
    except Unreachable as error:
        if not mirrors or changes.get("url") or options.get("load_fn"):
            raise
        options["sha256"] = None  # the mirror's file is in another format
        report = load(mirrors[0])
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
