"""The plan of a load: which saved tensor goes where, and how. It is made from names and shapes, and reads no values."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from workbench.base.errors import WorkbenchError
from workbench.checkpoints.layer_matching import COUNTER
from workbench.checkpoints.renaming import Pairs, find_renaming
from workbench.checkpoints.rule_summary import summarise
from workbench.checkpoints.rules import Rules, apply_rules
from workbench.checkpoints.stored import StoredTensor
from workbench.surgery.loading.adaptations import Adaptations, Fit, Status, find_fit
from workbench.surgery.loading.places import Place

MATCHES = ("auto", "exact", "order")
FILLED = ("loaded", "adapted")


class Transfer(NamedTuple):
    name: str  # in the model; in the checkpoint for a tensor that is unused or dropped
    status: Status
    source: str | None = None
    reason: str = ""
    convert: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass
class LoadPlan:
    steps: dict[str, Transfer]  # by the model's names
    unused: list[str]
    rules: dict[str, str] = field(default_factory=dict)
    proposals: list[dict[str, str]] = field(default_factory=list)

    def share(self, places: Mapping[str, Place]) -> float:
        """Of the model's parameters, each counted once; of its buffers, if it has no parameters."""
        counted = {name: place for name, place in places.items() if place.is_parameter} or places
        sizes = {_identity(name, place): math.prod(place.shape) for name, place in counted.items()}
        filled = {_identity(step.name, places[step.name]) for step in self.steps.values() if step.status in FILLED}
        return sum(size for identity, size in sizes.items() if identity in filled) / max(sum(sizes.values()), 1)


def _identity(name: str, place: Place) -> Hashable:
    return name if place.identity is None else place.identity


def make_plan(
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    origin: str,
    *,
    rename: Rules | None = None,
    match: str = "auto",
    adaptations: Adaptations | None = None,
) -> LoadPlan:
    options = adaptations or Adaptations()
    ties: dict[Hashable, list[str]] = defaultdict(list)
    for name, place in places.items():
        ties[_identity(name, place)].append(name)
    if match == "order":
        pairs, proposals = _pairs_by_order(saved, places, ties, origin, options), list[Pairs]()
    else:
        pairs, proposals = _pairs_by_name(saved, places, ties, apply_rules(rename or {}, saved, origin), match)

    sources = {name: source for source, name in pairs.items()}
    fits = {name: find_fit(name, source, saved, places, options) for name, source in sources.items()}
    for name, fit in list(fits.items()):  # a saved bias means nothing beside a head's fresh weight
        weight = fits.get(f"{name.removesuffix('bias')}weight") if places[name].is_head else None
        if weight and weight.status == "skipped" and fit.status != "skipped":
            fits[name] = Fit("skipped", "the head's weight is skipped")
    steps = {}
    for name, place in places.items():
        twins = [other for other in ties[_identity(name, place)] if other in fits and fits[other].status in FILLED]
        if name in fits and (fits[name].status in FILLED or not twins):
            steps[name] = Transfer(name, fits[name].status, sources[name], *fits[name][1:])
        elif twins and name not in fits:
            steps[name] = Transfer(name, fits[twins[0]].status, None, f"tied to {twins[0]!r}")
        elif twins:
            steps[name] = Transfer(name, "skipped", sources[name], f"{fits[name].reason}; tied to {twins[0]!r}")
        elif skipped := [other for other in ties[_identity(name, place)] if other in fits]:
            steps[name] = Transfer(name, "skipped", None, f"tied to {skipped[0]!r}")
        elif not name.endswith(COUNTER):
            steps[name] = Transfer(name, "missing")

    def rules_for(chosen: Pairs) -> dict[str, str]:
        return summarise(chosen, (name for name in saved if name not in chosen))

    # A counter has no place in a frozen BatchNorm, and is no loss there.
    layers = {source.rpartition(".")[0] for source in pairs}
    unused = [name for name in saved if name not in pairs]
    unused = [name for name in unused if not (name.endswith(COUNTER) and name.rpartition(".")[0] in layers)]
    return LoadPlan(steps, unused, rules_for(pairs), [rules_for(pairs | proposal) for proposal in proposals])


def _pairs_by_name(
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    ties: Mapping[Hashable, list[str]],
    renamed: Pairs,
    match: str,
) -> tuple[Pairs, list[Pairs]]:
    original = {new: old for old, new in renamed.items()}
    # A name is not looking for a partner when it is tied to one that has its own.
    served = {name for names in ties.values() if any(other in original for other in names) for name in names}
    found = find_renaming(
        {new: saved[old].shape for old, new in renamed.items()},
        {name: place.shape for name, place in places.items() if name in original or name not in served},
        optional=(name for names in ties.values() for name in names[1:]),
    )
    pairs = {original[old]: new for old, new in found.pairs.items()}
    proposals = [{original[old]: new for old, new in proposal.items()} for proposal in found.proposals]
    if match == "auto":
        return pairs, proposals
    exact = {old: new for old, new in renamed.items() if new in places}
    return exact, [pairs | proposal for proposal in proposals] or ([pairs] if pairs != exact else [])


def _pairs_by_order(
    saved: Mapping[str, StoredTensor],
    places: Mapping[str, Place],
    ties: Mapping[Hashable, list[str]],
    origin: str,
    options: Adaptations,
) -> Pairs:
    def uncounted(names: list[str]) -> list[str]:
        return [name for name in names if not name.endswith(COUNTER)]

    everything, untied = list(places), [names[0] for names in ties.values()]
    listings = [(list(saved), names) for names in (everything, untied)]
    listings += [(uncounted(sources), uncounted(names)) for sources, names in listings]
    sources, names = next((pair for pair in listings if len(pair[0]) == len(pair[1])), listings[0])
    for index, (source, name) in enumerate(zip(sources, names, strict=False)):
        fit = find_fit(name, source, saved, places, options)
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
    return dict(zip(sources, names, strict=True))
