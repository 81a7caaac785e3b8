"""The param groups of a part of the model, for one of several optimizers."""

import json
from collections.abc import Collection
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.model.running.context import ModelContext
from workbench.model.structure.targets import Target
from workbench.surgery.rates.groups import all_groups, optimizer_groups

TARGET_KEY = "target"  # in a group, as JSON: an optimizer's state dict keeps it, so it outlives a restart


def groups_for(
    context: ModelContext, target: Target | None, exclude: Target | None, awaited: Collection[int] = ()
) -> list[dict[str, Any]]:
    """The plan's groups, each cut down to the selected parameters.

    If those are all frozen, the ones whose ids are `awaited` serve: a schedule will unfreeze them.
    """
    tree = context.tree()
    if target is None and exclude is None:
        return optimizer_groups(tree, context.rates)
    resolver = context.resolver(tree)
    # Text stays as it is, so that it also covers layers that are added later.
    included, excluded = (each if isinstance(each, str) else resolver.spec(each) for each in (target, exclude))
    spec = included if exclude is None else {"select": [included], "exclude": excluded}
    selection = resolver.select(spec)
    chosen = selection.parameters.values()
    wanted = {id(each) for each in chosen if each.requires_grad} or set(map(id, chosen)).intersection(awaited)
    if not wanted:
        cause = "are all frozen" if chosen else "have no parameters"
        raise WorkbenchError(f"There are no groups, because the selected layers {cause}. {selection!r}.")
    groups = [group.for_optimizer() for group in all_groups(tree, context.rates)]
    for group in groups:
        group |= {"params": [each for each in group["params"] if id(each) in wanted], TARGET_KEY: json.dumps(spec)}
    return [group for group in groups if group["params"]]
