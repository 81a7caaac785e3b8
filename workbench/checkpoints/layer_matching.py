"""Pair layers whose paths differ, by how they repeat, by their shapes, and by the words in their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from workbench.checkpoints.stored import Shape, without_unit_kernel

StoredLayer = dict[str, tuple[str, Shape]]  # for each last part, such as `weight`, the tensor's full name and shape
Layers = dict[str, StoredLayer]
COUNTER = "num_batches_tracked"  # older files lack it, and PyTorch lets them
_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")
_SAME_WORD = {
    **{"q": "query", "k": "key", "v": "value", "o": "out", "output": "out"},
    **{"wq": "query", "wk": "key", "wv": "value", "wo": "out"},
    **dict.fromkeys(("ln", "bn", "layernorm", "batchnorm"), "norm"),
    **{"attn": "attention", "ffn": "mlp", "ff": "mlp"},
    **dict.fromkeys(("blocks", "layer", "layers", "h"), "block"),
    **dict.fromkeys(("fc", "classifier"), "head"),
}


def template(name: str) -> str:
    return _INDEX.sub("*", name)


def indices(name: str) -> tuple[str, ...]:
    return tuple(_INDEX.findall(name))


def words(name: str) -> list[str]:
    """With one spelling for each, so that `ln_1` and `norm1` have the same."""
    name = name.replace("post_attention", "mlp")  # the norm after the attention is the one before the MLP
    return [_SAME_WORD.get(word.lower(), word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)]


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key under which `blocks.2` comes before `blocks.10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.findall(r"\d{1,9}|\D+", name)]


def layers_of(shapes: Mapping[str, Shape], spelling: Callable[[str], str]) -> Layers:
    layers: Layers = defaultdict(dict)
    for name, shape in shapes.items():
        parent, _, leaf = spelling(name).rpartition(".")
        if leaf in ("weight", "bias", "running_mean", "running_var", COUNTER) or leaf.startswith(("weight_", "bias_")):
            layers[parent][leaf] = name, without_unit_kernel(shape)
        else:  # a free parameter, such as a class token, is a layer to itself
            layers[spelling(name)][""] = name, shape
    return dict(layers)


def _signature(layer: StoredLayer) -> Hashable:
    return frozenset((leaf, shape) for leaf, (_, shape) in layer.items() if leaf != COUNTER)


def without_rivals(layers: Layers) -> set[str]:
    """The layers whose shapes no other has, but for the same layer in other blocks."""
    kinds: dict[Hashable, set[str]] = defaultdict(set)
    for path, layer in layers.items():
        kinds[_signature(layer)].add(template(path))
    return {path for path, layer in layers.items() if len(kinds[_signature(layer)]) == 1}


def match_layers(old: Layers, new: Layers) -> tuple[list[dict[str, str]], dict[str, str]]:
    """Groups of pairs that have no rival of the same shapes, and a guess at the rest by their words and order."""
    unrivalled: list[dict[str, str]] = []
    guesses: dict[str, str] = {}
    old, new = dict(old), dict(new)
    for repeated in (True, False):
        old_families, new_families = _families(old, repeated), _families(new, repeated)
        for signature, left in old_families.items():
            right = new_families.get(signature, {})
            if not right:
                continue
            named = _by_words(list(left), list(right))
            rest = [name for name in left if name not in named], [name for name in right if name not in named.values()]
            guessed = dict(zip(*rest, strict=True)) if len(rest[0]) == len(rest[1]) else {}
            for before, after in (named | guessed).items():
                pairs = {path: right[after][index] for index, path in left[before].items()}
                for path, partner in pairs.items():
                    del old[path], new[partner]
                if len(left) == len(right) == 1:
                    unrivalled.append(pairs)
                else:
                    guesses |= pairs
    return unrivalled, guesses


def _families(layers: Layers, repeated: bool) -> dict[Hashable, dict[str, dict[Hashable, str]]]:
    """By signature and then by name: the same layer in every block if `repeated`, or else each layer alone."""
    members: dict[str, dict[Hashable, str]] = defaultdict(dict)
    for path in layers:
        name, index = (template(path), indices(path)) if repeated else (path, ())
        members[name][index] = path
    families: dict[Hashable, dict[str, dict[Hashable, str]]] = defaultdict(dict)
    for name, paths in members.items():
        if len(paths) > 1 or not repeated:
            families[frozenset((index, _signature(layers[path])) for index, path in paths.items())][name] = paths
    return families


def _telling_words(names: list[str]) -> dict[str, set[str]]:
    """The words of each name, less those that all the names have."""
    found = {name: set(words(name)) for name in names}
    common = set.intersection(*found.values()) if len(names) > 1 else set()
    return {name: own - common for name, own in found.items()}


def _by_words(old: list[str], new: list[str]) -> dict[str, str]:
    """Among layers of equal shapes, those that their names tell apart, as `q_proj` and `query`."""
    if len(old) == len(new) == 1:
        return {old[0]: new[0]}
    if len(old) * len(new) > 10_000:
        return {}
    left, right = _telling_words(old), _telling_words(new)
    numbers = [{word for own in side.values() for word in own if word.isdigit()} for side in (left, right)]
    usable = numbers[0] == numbers[1]  # 1 and 2 against 0 and 1 would mislead

    def likeness(before: str, after: str) -> float:
        shared = [word for word in left[before] & right[after] if usable or not word.isdigit()]
        return len(shared) / max(len(left[before] | right[after]), 1)

    scores = {(before, after): likeness(before, after) for before in old for after in new}
    pairs = {}
    for before in old:
        after = max(new, key=lambda after: scores[before, after])
        rivals = [scores[before, other] for other in new if other != after]
        rivals += [scores[other, after] for other in old if other != before]
        if scores[before, after] > max(rivals):
            pairs[before] = after
    rest = [name for name in old if name not in pairs], [name for name in new if name not in pairs.values()]
    if pairs and len(rest[0]) == len(rest[1]) == 1:
        pairs[rest[0][0]] = rest[1][0]
    return pairs
