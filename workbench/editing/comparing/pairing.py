"""Which layer of another model is which of ours, and then which call is which."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from workbench.checkpoints.compare import pair_tensors
from workbench.checkpoints.rules import Rules, apply_rules, as_rules
from workbench.checkpoints.stored import StoredTensor, in_memory
from workbench.editing.comparing.recording import Call, Recording
from workbench.model.structure.tree import Layer, Tree, is_saved, join
from workbench.tensors.chunks import has_values


def pair_layers(ours: Tree, theirs: Tree, rename: Rules | None) -> dict[str, str]:
    """Their path for each of ours. Tensors are paired as in `diff`, and layers by the tensors under them."""
    old, new = _stored(theirs), _stored(ours)
    tensors = pair_tensors(old, new, apply_rules(as_rules(rename), old, "the other model"))
    holders = _by_contents(theirs, tensors)
    pairs: dict[str, str] = {}
    for contents, chain in _by_contents(ours, tensors.values()).items():
        others = holders.get(contents, [])
        pairs |= {path: path for path in chain} if chain == others else dict(zip(chain, others, strict=False))
    pairs[""] = ""
    taken = set(pairs.values())
    for layer in ours.layers.values():
        if (other := theirs.layers.get(pairs.get(layer.path, "."))) is None:
            continue
        namesakes = {child: theirs.layers.get(join(other.path, child.name)) for child in layer.children}
        moved = (child for child, twin in namesakes.items() if child.path in pairs and twin)
        if any(pairs[child.path] != join(other.path, child.name) for child in moved):
            continue  # renumbered, so that an equal name is a coincidence
        same_names = [child.name for child in layer.children] == [child.name for child in other.children]
        for child, twin in namesakes.items():
            is_free = twin is not None and child.path not in pairs and twin.path not in taken
            if twin and is_free and (same_names or not child.name.isdecimal() or _kind(child) == _kind(twin)):
                pairs[child.path] = twin.path
    return pairs


def _stored(tree: Tree) -> dict[str, StoredTensor]:
    return {name: in_memory(s.tensor) for name, s in tree.tensors.items() if is_saved(s) and has_values(s.tensor)}


def _by_contents(tree: Tree, names: Iterable[str]) -> dict[tuple[int, ...], list[str]]:
    """The layers that hold exactly these of the tensors, innermost first."""
    contents = defaultdict(list)
    for number, name in enumerate(names):
        layer = tree.layers[tree.tensors[name].path]
        for holder in (layer, *layer.ancestors()):
            contents[holder.path].append(number)
    found = defaultdict(list)
    for path, numbers in contents.items():
        found[tuple(numbers)].append(path)
    return found


def _kind(layer: Layer) -> str:
    return type(layer.module).__name__


def _is_plain(call: Call) -> bool:
    return not call.layer.tensors and not call.layer.children


def pair_calls(ours: Recording, theirs: Recording, layers: Mapping[str, str], *, by_order: bool) -> dict[Call, Call]:
    """The calls of paired layers, in turn. With `by_order`, layers with no weights pair by what ran before them."""
    mine, others = _by_path(ours), _by_path(theirs)
    pairs: dict[Call, Call] = {}
    for path, calls in mine.items():
        partners = others.get(layers.get(path, "."), [])
        # One ReLU may serve two places in one model and one place in the other.
        if len(calls) == len(partners) or not (by_order and _is_plain(calls[0])):
            pairs.update(zip(calls, partners, strict=False))
    if by_order:
        left = _open_calls(ours, pairs)
        right = _open_calls(theirs, {call: call for call in pairs.values()})
        for after, calls in left.items():
            partners = right.get(after, [])
            if len(calls) == len(partners):
                pairs.update(zip(calls, partners, strict=True))
                continue
            for call in calls:
                if twin := next((each for each in partners if _kind(each.layer) == _kind(call.layer)), None):
                    pairs[call], partners = twin, partners[partners.index(twin) + 1 :]
    return pairs


def _by_path(recording: Recording) -> dict[str, list[Call]]:
    found = defaultdict(list)
    for call in recording.calls:
        found[call.layer.path].append(call)
    return found


def _open_calls(recording: Recording, paired: Mapping[Call, Call]) -> dict[Call | None, list[Call]]:
    """Unpaired calls of layers with no weights, under the other model's call that they directly follow."""
    found: dict[Call | None, list[Call]] = defaultdict(list)
    after: Call | None = None
    for call in recording.calls:
        if call not in paired and _is_plain(call):
            found[after].append(call)
        elif call in paired or call.layer.tensors:
            after = paired.get(call, call)
    return found
