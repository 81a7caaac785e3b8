"""The plan of a load: which saved tensor goes where, and how. It is made from names and shapes, and reads no values."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.companions.group import Group
from workbench.checkpoints.companions.reparametrized import MaskedTensor
from workbench.checkpoints.layer_matching import COUNTER
from workbench.checkpoints.rule_summary import summarize
from workbench.checkpoints.rules import Rules, apply_rules
from workbench.checkpoints.stored import StoredTensor
from workbench.integrations.fused_projections import groups_by_config
from workbench.integrations.key_conversions import never_saved
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.adaptations import Adaptations, Fit, Status, find_fit
from workbench.surgery.loading.fusing import GroupCount
from workbench.surgery.loading.matching import Matching, match_by_name
from workbench.surgery.loading.places import Place, ties_of

MATCHES = ("auto", "exact", "order")
FILLED = ("loaded", "adapted")


class Transfer(NamedTuple):
    name: str  # in the model; in the checkpoint for a tensor that is unused, unreadable or dropped
    status: Status
    sources: Sequence[str] = ()  # names in the checkpoint
    reason: str = ""
    stored: StoredTensor | None = None  # what fills it, unless that happens through a tie
    convert: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass
class LoadPlan:
    steps: dict[str, Transfer]  # by the model's names
    leftovers: list[Transfer]  # the checkpoint's tensors that go nowhere
    rules: dict[str, str] = field(default_factory=dict)
    proposals: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    masked_out: dict[str, int] = field(default_factory=dict)  # how many saved values a mask keeps out of a tensor
    outside: list[str] = field(default_factory=list)  # names on either side that have no step, for a load's target

    @property
    def unused(self) -> list[str]:
        return [step.name for step in self.leftovers if step.status == "unused"]

    def share(self, places: Mapping[str, Place]) -> float:
        """Of the model's parameters, each counted once; of its buffers, if it has no parameters."""
        expected = {name: place for name, place in places.items() if name in self.steps}
        counted = {name: place for name, place in expected.items() if place.is_parameter} or expected
        filled = total = 0
        for names in ties_of(counted).values():
            total += (size := math.prod(places[names[0]].shape))
            if any(self.steps[name].status in FILLED for name in names):
                filled += size - max(self.masked_out.get(name, 0) for name in names)
        return filled / total if total else float(all(step.status in FILLED for step in self.steps.values()))


def make_plan(
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    tree: Tree,
    origin: str,
    *,
    rename: Rules | None = None,
    match: str = "auto",
    adaptations: Adaptations | None = None,
    saved_groups: GroupCount = lambda name: groups_by_config(name, {}),
    only: Collection[str] | None = None,
) -> LoadPlan:
    """`match` may also be "certain", which infers nothing. `saved_groups` gives the order of a fused projection.

    With `only`, there are steps for those of the model's names alone. All names are still evidence for the matching.
    """
    options = adaptations or Adaptations()
    if match == "order":
        matching = _match_by_order(saved, places, origin, options)
    else:
        ruled = apply_rules(rename or {}, saved, origin)
        matching = match_by_name(saved, ruled, places, tree, origin, evidence=match, saved_groups=saved_groups)
    sources, wanted = matching.sources, places if only is None else only
    fits = {
        name: find_fit(name, sources[name][0], each, saved, places, options)
        for name, each in matching.tensors.items()
        if name in wanted or (places[name].is_head and f"{name.removesuffix('weight')}bias" in wanted)
    }
    for name, fit in list(fits.items()):  # a saved bias means nothing beside a head's fresh weight
        weight = fits.get(f"{name.removesuffix('bias')}weight") if places[name].is_head else None
        if weight and weight.status == "skipped" and fit.status != "skipped":
            fits[name] = Fit("skipped", "the head's weight is skipped")
    computed = {name for name in never_saved(tree) if name in places and not tree.tensors[name].tensor.is_meta}
    tied = {name: names for names in ties_of(places).values() for name in names}
    steps = {}
    for name in filter(wanted.__contains__, places):
        twins = [other for other in tied[name] if other in fits and fits[other].status in FILLED]
        if name in fits and (fits[name].status in FILLED or not twins):
            status, reason, convert = fits[name]
            reason = reason or matching.conversions.get(name) or _decoding(matching.tensors[name])
            steps[name] = Transfer(name, status, sources[name], reason, matching.tensors[name], convert)
        elif twins and name not in fits:
            steps[name] = Transfer(name, fits[twins[0]].status, (), f"tied to {twins[0]!r}")
        elif twins:
            steps[name] = Transfer(name, "skipped", sources[name], f"{fits[name].reason}; tied to {twins[0]!r}")
        elif skipped := [other for other in tied[name] if other in fits]:
            steps[name] = Transfer(name, "skipped", (), f"tied to {skipped[0]!r}")
        elif not name.endswith(COUNTER) and name not in computed:
            steps[name] = Transfer(name, "missing")
    return LoadPlan(steps, _leftovers(saved, matching), matching.rules, matching.proposals, matching.notes)


def _decoding(tensor: StoredTensor) -> str:
    if isinstance(tensor, Group) and not isinstance(tensor, MaskedTensor):
        return f"computed from several saved ones ({tensor.kind})"
    return ""


def _leftovers(saved: Mapping[str, StoredTensor], matching: Matching) -> list[Transfer]:
    used = {source for sources in matching.sources.values() for source in sources}
    layers = {source.rpartition(".")[0] for source in used}
    found = []
    for name, tensor in saved.items():
        if tensor.problem:
            found.append(Transfer(name, "unreadable", [name], tensor.problem))
        # A counter has no place in a frozen BatchNorm, and is no loss there.
        elif name not in used and not (name.endswith(COUNTER) and name.rpartition(".")[0] in layers):
            found.append(Transfer(name, "unused", [name], matching.why_unused.get(name, ""), tensor))
    return found


def _match_by_order(
    saved: Mapping[str, StoredTensor], places: Mapping[str, Place], origin: str, options: Adaptations
) -> Matching:
    def uncounted(names: list[str]) -> list[str]:
        return [name for name in names if not name.endswith(COUNTER)]

    everything, untied = list(places), [names[0] for names in ties_of(places).values()]
    listings = [(list(saved), names) for names in (everything, untied)]
    listings += [(uncounted(sources), uncounted(names)) for sources, names in listings]
    sources, names = next((pair for pair in listings if len(pair[0]) == len(pair[1])), listings[0])
    for index, (source, name) in enumerate(zip(sources, names, strict=False)):
        fit = find_fit(name, source, saved[source], saved, places, options)
        is_other_head = places[name].is_head and len(saved[source].shape) == len(places[name].shape)
        if fit.status == "skipped" and not (is_other_head and len(sources) == len(names)):
            raise WorkbenchError(
                f"Matching '{origin}' by order pairs its tensor {index + 1}, {source!r}, with {name!r}, but "
                f"{fit.reason}. Use drop= for tensors that the model lacks, or match by name. "
                "A safetensors file usually has its names sorted, and so has lost the model's order."
            )
    if len(sources) != len(names):
        raise WorkbenchError(
            f"'{origin}' has {len(sources):,} tensors and the model has {len(names):,}, so they cannot be matched "
            "by order. Use drop= for tensors that the model lacks, or match by name."
        )
    pairs = dict(zip(sources, names, strict=True))
    return Matching(
        {name: saved[source] for source, name in pairs.items()},
        {name: [source] for source, name in pairs.items()},
        rules=summarize(pairs, (name for name in saved if name not in pairs)),
    )
