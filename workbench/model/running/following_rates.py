"""Keeping what was set for some parameters with those parameters, whatever an edit does to their names."""

from contextlib import suppress

from workbench.base.errors import WorkbenchError
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure.rate_plan import PartRule, RatePlan
from workbench.model.structure.tree import Tree


def follow_parameters(before: Tree, earlier: RatePlan, context: ModelContext, journal: Journal) -> None:
    """`before` and `earlier` are from the start of an edit, which may have reported some of its moves since."""
    plan = context.rates
    if not plan.entries or len(plan.entries) != len(earlier.entries):
        return
    tree, scopes = context.tree(), []
    name_of = {id(parameter): name for name, parameter in tree.parameters.items()}
    stayed = {name: name_of[id(each)] for name, each in before.parameters.items() if id(each) in name_of}
    old = set(stayed.values())
    for was, entry in zip(earlier.entries, plan.entries, strict=True):
        scope = entry.scope
        if scope is not None and was.scope is not None:
            wanted = {stayed[name] for name in was.scope.members(before) if name in stayed}
            if isinstance(entry, PartRule) and entry.spec is not None and len(old) < len(name_of):
                with suppress(WorkbenchError):  # it names a layer that has gone
                    selected = context.resolver(tree).select(entry.spec).parameters.values()
                    matches = {name_of[id(each)] for each in selected}
                    if wanted and matches & old == wanted:  # after a renumbering, it may describe other layers
                        wanted = matches
            scope = scope.adding(tree, wanted - scope.members(tree)).without(tree, old - wanted)
        scopes.append(scope)
    if (followed := plan.with_scopes(scopes)) is not plan:
        journal.set_attribute(context, "rates", followed)
