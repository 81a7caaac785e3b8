"""The mixtures that a target names, with what their routers allow."""

from dataclasses import dataclass

from workbench.analysis.experts.finding import Mixture, find_mixtures
from workbench.analysis.experts.routing import Limits, routing_limits
from workbench.base.errors import WorkbenchError, did_you_mean, quoted
from workbench.model.running.context import ModelContext
from workbench.model.running.probing import with_inputs
from workbench.model.structure.experts import is_named_expert
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree, is_within


@dataclass
class Survey:
    context: ModelContext  # on the meta device, where values do not matter, it may have synthetic inputs
    every: list[Mixture]
    targeted: list[Mixture]
    limits: dict[Mixture, Limits]

    @classmethod
    def of(cls, context: ModelContext, target: Target | None) -> "Survey":
        if all(parameter.is_meta for parameter in context.model.parameters()):
            context = with_inputs(context) or context
        else:
            context.require_example("Removing experts")
            context.trace()
        every = find_mixtures(context.weights())
        if not (targeted := _selected(every, context, target)):
            raise WorkbenchError(why_no_experts(every, context.tree()))
        limits = routing_limits(every, context)
        for mixture in every:
            if mixture not in limits:
                mixture.lock = mixture.lock or "its router makes no matrix product on the example inputs"
        return cls(context, every, targeted, limits)

    def named(self, name: str) -> Mixture:
        """The mixture of that name, or else the one mixture that the layer of that name has a part in."""
        found = [each for each in self.every if each.name == name]
        if not found and name in self.context.tree().layers:
            found = _selected(self.every, self.context, name)
        if len(found) != 1:
            names = [each.name for each in self.every]
            hint = did_you_mean(name, names) or f" The mixtures are {quoted(names)}."
            raise WorkbenchError(f"No mixture of experts is named {name!r}.{hint}")
        return found[0]


def why_no_experts(every: list[Mixture], tree: Tree) -> str:
    if every:
        return f"Found no experts in the target. The mixtures are {quoted(each.name for each in every)}."
    needed = "a stack with a matrix for each expert, or a list of layers, beside a router with one output for each"
    if named := next((slot for slot in tree.tensors.values() if is_named_expert(slot)), None):
        return f"{named.name!r} seems to belong to experts, but not in a form that can be cut. That takes {needed}."
    return f"Found no mixture of experts in the model: {needed}."


def _selected(mixtures: list[Mixture], context: ModelContext, target: Target | None) -> list[Mixture]:
    names = [slot.name for slot in context.select(target)._slots()]
    return [
        mixture
        for mixture in mixtures
        if any(name in mixture.axes or any(is_within(name, each.path) for each in mixture.lists) for name in names)
    ]
