"""Find which tensors on one side are which on the other, from their names and shapes alone.

Only names are evidence: equal names, a known synonym, or a changed prefix before equal endings. What has a rival of
the same shape, or nothing but its shape to go by, is left to the user as a proposal.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from workbench.checkpoints.layer_matching import (
    Layers,
    indices,
    layers_of,
    match_layers,
    natural,
    template,
    without_rivals,
    words,
)
from workbench.checkpoints.stored import Shape
from workbench.model.structure.tree import is_within
from workbench.model.structure.wrappers import ANY_WRAPPER_PART

Pairs = dict[str, str]
_SYNONYMS = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_MOST_RIVALS = 64  # an ending that more names than this share, such as `weight`, says nothing


@dataclass
class Renaming:
    pairs: Pairs = field(default_factory=dict)  # old name to new, with the equal ones
    proposals: list[Pairs] = field(default_factory=list)  # each is one way to go on
    # The pairs that need no inference: equal names, other spellings, or one prefix that every name gains or loses.
    certain: Pairs = field(default_factory=dict)


def _canonical(name: str) -> str:
    parent, dot, leaf = ANY_WRAPPER_PART.sub("", name).rpartition(".")
    return parent + dot + _SYNONYMS.get(leaf, leaf)


def _unique_by(key: Callable[[str], Hashable], names: Iterable[str]) -> dict[Hashable, str]:
    keys = {name: key(name) for name in names}
    counts = Counter(keys.values())
    return {value: name for name, value in keys.items() if counts[value] == 1}


def find_renaming(old: Mapping[str, Shape], new: Mapping[str, Shape], optional: Iterable[str] = ()) -> Renaming:
    """Pair the names of `old` with those of `new`. The `optional` names of `new` need no partner."""
    search = _PairSearch(old, new, set(optional))
    search.accept({name: name for name in old if name in new})
    search.by_spelling()
    certain = dict(search.pairs)
    while search.by_prefix():
        pass
    search.by_layers()
    search.by_leaf()
    if not search.old and len(moves := prefix_changes(search.pairs)) == 1 and "" in moves.pop():
        certain = search.pairs
    proposals = [_merged(option, search.guesses) for option in search.alternatives or [{}]]
    return Renaming(search.pairs, [found for found in map(search.still_open, proposals) if found], certain)


def prefix_changes(pairs: Pairs) -> set[tuple[str, str]]:
    """What is left of each pair of names without their common ending."""
    changes = set()
    for before, after in pairs.items():
        prefixes = {ending: prefix for prefix, ending in _splits(after)}
        changes.add(next(((p, prefixes[end]) for p, end in _splits(before) if end in prefixes), (before, after)))
    return changes


def _merged(first: Pairs, second: Pairs) -> Pairs:
    taken = set(first.values())
    return first | {before: after for before, after in second.items() if before not in first and after not in taken}


class _PairSearch:
    def __init__(self, old: Mapping[str, Shape], new: Mapping[str, Shape], optional: set[str]) -> None:
        self.old, self.new, self.optional = dict(old), dict(new), optional  # the names that have no partner yet
        self.pairs: Pairs = {}
        self.alternatives: list[Pairs] = []  # proposals that exclude each other
        self.guesses: Pairs = {}  # the rest of what is proposed
        self.spelled = [{_canonical(name): shape for name, shape in side.items()} for side in (old, new)]
        self.disputed: set[str] = set()  # names of `old`

    def accept(self, pairs: Pairs) -> None:
        for before, after in self.still_open(pairs).items():
            if after in self.new:
                self.pairs[before] = after
                del self.old[before], self.new[after]

    def still_open(self, pairs: Pairs) -> Pairs:
        return {before: after for before, after in pairs.items() if before in self.old and after in self.new}

    def propose(self, pairs: Pairs) -> None:
        self.guesses = _merged(self.guesses, pairs)
        self.disputed.update(pairs)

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
                self.alternatives += [pairs, *rivals[:3]]
                self.disputed.update(pairs, *rivals)
            elif self._keeps_order(pairs) and not self._has_twin(rule, pairs):
                self.accept(pairs)
            else:
                self.propose(pairs)
            return True
        return False

    def _has_twin(self, rule: tuple[str, str], pairs: Pairs) -> bool:
        """Whether either side has the same endings and shapes under another prefix, though that is paired already."""
        in_every_block = indices(rule[0]) == indices(rule[1])
        for prefix, names, side in zip(rule, (pairs, pairs.values()), self.spelled, strict=True):
            shapes = {name[len(prefix) :].lstrip("."): side[name] for name in map(_canonical, names)}
            first = next(iter(shapes))
            for twin in (name.removesuffix(first) for name in side if _ends_with(name, first)):
                is_itself = template(twin[:-1]) == template(prefix) if in_every_block else twin[:-1] == prefix
                if not is_itself and all(side.get(twin + ending) == shape for ending, shape in shapes.items()):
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
        # A layer that is renamed in every block stays in its own.
        in_place = {(before, template(after)) for before, after in rules if indices(before) == indices(after)}
        for before, after in sorted(rules):
            if indices(before) == indices(after) or (before, template(after)) not in in_place:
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
        claimed = {after for proposal in (*self.alternatives, self.guesses) for after in proposal.values()}
        new = {name: shape for name, shape in self.new.items() if name not in claimed and name not in self.optional}
        return layers_of(old, _canonical), layers_of(new, _canonical)

    def by_layers(self) -> None:
        old, new = self._open_layers()
        unrivalled, guessed = match_layers(old, new)

        def tensors(layers: Pairs) -> Pairs:
            return {
                name: new[after][leaf][0]
                for before, after in layers.items()
                for leaf, (name, _) in old[before].items()
                if leaf in new[after]
            }

        changes = prefix_changes(self.pairs) | {("", "")}

        def names_agree(before: str, after: str) -> bool:
            if len(old) == 1 and not self.pairs and (_ends_with(before, after) or _ends_with(after, before)):
                return True  # a checkpoint of one layer, which gains or loses a prefix
            starts = (change for change in changes if is_within(before, change[0]))
            return any(words(f"{to}.{before[len(prefix) :]}") == words(after) for prefix, to in starts)

        # A layer of the same shapes is a rival even if it is paired already.
        lone = [without_rivals(layers_of(side, _canonical)) for side in self.spelled] if unrivalled else []
        for group in unrivalled:
            if all(
                before in lone[0] and after in lone[1] and names_agree(before, after) for before, after in group.items()
            ):
                self.accept(tensors(group))
            else:
                self.propose(tensors(group))
        self.propose(tensors(guessed))

    def by_leaf(self) -> None:
        """Within layers that are known to be the same, a tensor whose shape is the only such on both sides."""
        parents = {before.rpartition(".")[0]: after.rpartition(".")[0] for before, after in self.pairs.items()}
        old = _unique_by(lambda name: (parents.get(name.rpartition(".")[0]), self.old[name]), self.old)
        new = _unique_by(lambda name: (name.rpartition(".")[0], self.new[name]), self.new)
        found = {name: new[key] for key, name in old.items() if key in new and name not in self.disputed}
        self.propose(found)  # `weight_orig` for `weight`, say, could mean anything


def _ends_with(name: str, ending: str) -> bool:
    return not ending or f".{name}".endswith(f".{ending}")


def _splits(name: str) -> list[tuple[str, str]]:
    parts = _canonical(name).split(".")
    return [(".".join(parts[:cut]), ".".join(parts[cut:])) for cut in range(len(parts))]
