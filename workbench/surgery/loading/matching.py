"""Which saved tensor is which of the model's, by name.

In turn: the user's rules, transformers' own conversion, our renaming, fused projections, and blocks that edits moved.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench.checkpoints.key_conversions import in_module_layout
from workbench.checkpoints.renaming import Pairs, find_renaming, prefix_changes
from workbench.checkpoints.rule_summary import summarize
from workbench.checkpoints.stored import StoredTensor
from workbench.integrations.fused_projections import groups_in_model
from workbench.model.journal.moves import moves_of
from workbench.model.structure.tree import Tree
from workbench.surgery.loading.fusing import GroupCount, refit_projections
from workbench.surgery.loading.numbering import best_numbering, numberings
from workbench.surgery.loading.places import Place, ties_of

_UNKNOWN_ORDER = "no config settles the order of the fused rows, so split or join them with filter_fn"


@dataclass
class Matching:
    """`tensors`, `sources` and `conversions` are by the model's names."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)  # names in the checkpoint
    conversions: dict[str, str] = field(default_factory=dict)  # what was done, if it is more than a renaming
    why_unused: dict[str, str] = field(default_factory=dict)  # by the checkpoint's names, where there is more to say
    rules: dict[str, str] = field(default_factory=dict)
    proposals: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def match_by_name(
    saved: Mapping[str, StoredTensor],
    ruled: Pairs,
    places: Mapping[str, Place],
    tree: Tree,
    origin: str,
    *,
    evidence: str,
    saved_groups: GroupCount,
) -> Matching:
    """`ruled` has the names after the user's rules. `evidence` is "exact", "certain" or "auto"."""
    options = numberings(places, moves_of(tree.model))
    shapes = {name: place.shape for option in reversed(options) for name, place in option.places.items()}
    converted = in_module_layout(tree, {new: saved[old] for old, new in ruled.items()}, shapes)
    tensors, original = converted.tensors, {new: old for old, new in ruled.items()}
    sources = {key: [original[name] for name in names] for key, names in converted.sources.items()}

    found = [_pair(tensors, option.places, evidence) for option in options]
    best = best_numbering(options, [pairs for pairs, _ in found], origin, prefer_present=evidence != "auto")
    (pairs, proposals), (places, present) = found[best], options[best]

    matching = Matching(why_unused={original[name]: why for name, why in converted.failures.items()})

    def add(name: str, tensor: StoredTensor, names: list[str], conversion: str) -> None:
        if name not in present:
            matching.why_unused |= dict.fromkeys(names, "its layer was removed")
            return
        matching.tensors[present[name]], matching.sources[present[name]] = tensor, names
        matching.conversions |= {present[name]: conversion} if conversion else {}

    for key, name in pairs.items():
        add(name, tensors[key], sources[key], converted.rearranged.get(key, ""))
    taken, refitted = set(pairs.values()), set[str]()
    for keys, name, tensor in refit_projections(
        {key: tensor for key, tensor in tensors.items() if key not in pairs and not tensor.problem},
        {name: place.shape for name, place in places.items() if name not in taken},
        prefix_changes(pairs),
        lambda key: saved_groups(sources[key][0]),
        lambda name: groups_in_model(present.get(name, name), tree),
    ):
        names = [source for key in keys for source in sources[key]]
        if tensor is None:
            matching.why_unused |= dict.fromkeys(names, _UNKNOWN_ORDER)
        else:
            add(
                name, tensor, names, "split from a fused projection" if len(keys) == 1 else "joined into one projection"
            )
            refitted.update(keys)

    def rules_for(chosen: Pairs) -> dict[str, str]:
        plain = {key: sources[key][0] for key in tensors if key not in converted.rearranged and key not in refitted}
        wanted = {plain[key]: name for key, name in chosen.items() if key in plain}
        return summarize(wanted, (name for key, name in plain.items() if key not in chosen))

    matching.rules = rules_for(pairs)
    matching.proposals = [rules for more in proposals if (rules := rules_for(pairs | more)) != matching.rules]
    if shifted := next((name for name in pairs.values() if present.get(name, name) != name), None):
        matching.notes.append(
            f"The checkpoint is from before edits moved layers, so {shifted!r} goes to {present[shifted]!r}, and so on."
        )
    return matching


def _pair(saved: Mapping[str, StoredTensor], places: Mapping[str, Place], evidence: str) -> tuple[Pairs, list[Pairs]]:
    """The pairs to apply, and ways to go on. What the `evidence` does not allow is proposed."""
    ties = ties_of(places).values()
    # A name is not looking for a partner when it is tied to one that has its own.
    served = {name for names in ties if any(other in saved for other in names) for name in names}
    found = find_renaming(
        {name: tensor.shape for name, tensor in saved.items()},
        {name: place.shape for name, place in places.items() if name in saved or name not in served},
        optional=(name for names in ties for name in names[1:]),
    )
    if evidence == "auto":
        return found.pairs, found.proposals
    pairs = found.certain if evidence == "certain" else {name: name for name in saved if name in places}
    return pairs, [found.pairs | proposal for proposal in found.proposals or [{}]]
