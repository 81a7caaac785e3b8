"""Find which tensors on one side are which on the other, from their names and shapes alone.

The evidence, strongest first: equal names; a known synonym; a changed prefix; layers that repeat alike in every
block; a layer with shapes of its own. Whatever has a rival is left to the user, as a proposal.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from workbench.checkpoints.layer_matching import Layers, form_of, layers_of, match_layers, natural, template
from workbench.checkpoints.stored import Shape

Pairs = dict[str, str]
_SYNONYMS = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_MOST_RIVALS = 64  # an ending that more names than this share, such as `weight`, says nothing


@dataclass
class Renaming:
    pairs: Pairs = field(default_factory=dict)  # old name to new, with the equal ones
    proposals: list[Pairs] = field(default_factory=list)  # each is one way to go on


def _canonical(name: str) -> str:
    parent, dot, leaf = _WRAPPERS.sub("", name).rpartition(".")
    return parent + dot + _SYNONYMS.get(leaf, leaf)


def _unique_by(key: Callable[[str], Hashable], names: Iterable[str]) -> dict[Hashable, str]:
    keys = {name: key(name) for name in names}
    counts = Counter(keys.values())
    return {value: name for name, value in keys.items() if counts[value] == 1}


def find_renaming(old: Mapping[str, Shape], new: Mapping[str, Shape], optional: Iterable[str] = ()) -> Renaming:
    """Pair the names of `old` with those of `new`. The `optional` names of `new` need no partner."""
    search = _Search(old, new, set(optional))
    search.accept({name: name for name in old if name in new})
    search.by_spelling()
    while search.by_prefix():
        pass
    search.by_layers()
    search.by_leaf()
    return Renaming(search.pairs, [found for found in map(search.still_open, search.proposals) if found])


class _Search:
    def __init__(self, old: Mapping[str, Shape], new: Mapping[str, Shape], optional: set[str]) -> None:
        self.old, self.new, self.optional = dict(old), dict(new), optional  # the names that have no partner yet
        self.pairs: Pairs = {}
        self.proposals: list[Pairs] = []
        self.disputed: set[str] = set()  # names of `old`

    def accept(self, pairs: Pairs) -> None:
        for before, after in self.still_open(pairs).items():
            if after in self.new:
                self.pairs[before] = after
                del self.old[before], self.new[after]

    def still_open(self, pairs: Pairs) -> Pairs:
        return {before: after for before, after in pairs.items() if before in self.old and after in self.new}

    def dispute(self, *options: Pairs) -> None:
        self.proposals += options
        self.disputed.update(*options)

    def by_spelling(self) -> None:
        targets = _unique_by(_canonical, self.new)
        self.accept({name: targets[key] for key, name in _unique_by(_canonical, self.old).items() if key in targets})

    def by_prefix(self) -> bool:
        """Settle the changes of prefix that explain the most tensors. False when there is none left."""
        votes = self._prefix_votes()
        fits = {rule: sum(self.old[a] == self.new[b] for a, b in pairs.items()) for rule, pairs in votes.items()}
        ranked = sorted((rule for rule in votes if 2 * fits[rule] >= len(votes[rule])), key=lambda rule: -fits[rule])
        for rule in ranked:
            pairs = votes[rule]
            if len({name.rpartition(".")[0] for name in pairs}) < 2:
                continue  # a single layer has to be told from the others by its shapes
            taken = set(pairs.values())
            rivals = [
                votes[other]
                for other in ranked
                if other != rule
                and fits[other] >= 0.75 * fits[rule]
                and 2 * sum(a in pairs or b in taken for a, b in votes[other].items()) > len(votes[other])
            ]
            if rivals:
                self.dispute(pairs, *rivals[:3])
                self.disputed.update(*rivals)
            elif self._keeps_order(pairs):
                self.accept(pairs)
            else:
                self.dispute(pairs)
            return True
        return False

    def _prefix_votes(self) -> dict[tuple[str, str], Pairs]:
        """For each change of prefix, the pairs that it would make."""
        endings: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in self.new:
            for prefix, ending in _splits(name):
                endings[ending].append((prefix, name))
        rules: set[tuple[str, str]] = set()
        open_names = [name for name in self.old if name not in self.disputed]
        for name in open_names:
            for prefix, ending in _splits(name):  # longest ending first
                fitting = [(prefix, other) for other, to in endings[ending][: _MOST_RIVALS + 1] if self._fit(name, to)]
                if fitting:
                    rules.update(fitting if len(endings[ending]) <= _MOST_RIVALS and "." in ending else ())
                    break
        targets = {(prefix, ending): name for ending, found in endings.items() for prefix, name in found}
        successors = defaultdict(list)
        for before, after in sorted(rules):
            successors[before].append(after)
        votes: dict[tuple[str, str], Pairs] = defaultdict(dict)
        for name in open_names:
            for prefix, ending in _splits(name):
                for after in successors.get(prefix, ()):
                    if (after, ending) in targets:
                        votes[prefix, after][name] = targets[after, ending]
        return votes

    def _fit(self, before: str, after: str) -> bool:
        return self.old[before] == self.new[after]

    def _keeps_order(self, pairs: Pairs) -> bool:
        """False when numbered siblings would cross: then an equal name among them is a coincidence."""
        moved = {template(before) for before, after in pairs.items() if template(before) == template(after)}
        families = defaultdict(list)
        for before, after in (self.pairs | pairs).items():
            if moved and template(before) in moved and template(before) == template(after):
                families[template(before)].append((natural(before), natural(after)))
        orders = ([after for _, after in sorted(family)] for family in families.values())
        return all(order == sorted(order) for order in orders)

    def _open_layers(self) -> tuple[Layers, Layers]:
        old = {name: shape for name, shape in self.old.items() if name not in self.disputed}
        claimed = {after for proposal in self.proposals for after in proposal.values()}
        new = {name: shape for name, shape in self.new.items() if name not in claimed and name not in self.optional}
        return layers_of(old, _canonical), layers_of(new, _canonical)

    def by_layers(self) -> None:
        old, new = self._open_layers()
        sure, unsure = match_layers(old, new)

        def tensors(layers: Pairs) -> Pairs:
            return {
                name: new[after][leaf][0]
                for before, after in layers.items()
                for leaf, (name, _) in old[before].items()
                if leaf in new[after]
            }

        # Two heads for different tasks can agree in shape by chance. So a matrix that has only its shape to go by
        # is taken only when the model has a place for all that is left of the checkpoint.
        paired = {before: after for group in (*sure, unsure) for before, after in group.items()}
        spare = Counter(form_of(layer) for path, layer in old.items() if path not in paired)
        spare -= Counter(form_of(layer) for path, layer in new.items() if path not in set(paired.values()))
        guesses = tensors(unsure)
        for group in sure:
            lone_matrix = len(group) == 1 and any(
                2 in (len(self.old[before]), len(self.new[after])) for before, after in tensors(group).items()
            )
            if (lone_matrix and spare) or not self._keeps_order(tensors(group)):
                guesses |= tensors(group)
            else:
                self.accept(tensors(group))
        if guesses:
            self.dispute(guesses)

    def by_leaf(self) -> None:
        """Within layers that are known to be the same, a tensor whose shape is the only such on both sides."""
        parents = {before.rpartition(".")[0]: after.rpartition(".")[0] for before, after in self.pairs.items()}
        old = _unique_by(lambda name: (parents.get(name.rpartition(".")[0]), self.old[name]), self.old)
        new = _unique_by(lambda name: (name.rpartition(".")[0], self.new[name]), self.new)
        found = {name: new[key] for key, name in old.items() if key in new and name not in self.disputed}
        if found:  # `weight_orig` for `weight`, say, could mean anything
            self.proposals.append(found)


def _splits(name: str) -> list[tuple[str, str]]:
    parts = _canonical(name).split(".")
    return [(".".join(parts[:cut]), ".".join(parts[cut:])) for cut in range(len(parts))]
