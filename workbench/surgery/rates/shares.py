"""The param groups of a part of the model, for one of several optimizers."""

import json
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.rates.groups import optimizer_groups

TARGET_KEY = "target"  # in a group, as JSON: an optimizer's state dict keeps it, so it outlives a restart


def groups_for(context: ModelContext, target: Target | None, exclude: Target | None) -> list[dict[str, Any]]:
    """The plan's groups, each cut down to the selected parameters."""
    tree = context.tree()
    groups = optimizer_groups(tree, context.rates)
    if target is None and exclude is None:
        return groups
    resolver = context.resolver(tree)
    # Text stays as it is, so that it also covers layers that are added later.
    included, excluded = (each if isinstance(each, str) else resolver.spec(each) for each in (target, exclude))
    spec = included if exclude is None else {"select": [included], "exclude": excluded}
    selection = resolver.select(spec)
    wanted = set(map(id, selection.parameters.values()))
    for group in groups:
        group |= {"params": [each for each in group["params"] if id(each) in wanted], TARGET_KEY: json.dumps(spec)}
    if not any(group["params"] for group in groups):
        cause = "are all frozen" if wanted else "have no parameters"
        raise WorkbenchError(f"There are no groups, because the selected layers {cause}. {selection!r}.")
    return [group for group in groups if group["params"]]
