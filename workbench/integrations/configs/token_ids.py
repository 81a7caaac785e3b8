"""Token ids in configs, generation settings and the attributes of modules, when a vocabulary is renumbered."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.integrations.configs.fields import GENERATION, config_of, owners, set_fields
from workbench.integrations.configs.sizes import token_holders, with_vocabulary
from workbench.model.journal import Journal
from workbench.model.running.token_ids import decoder_table
from workbench.model.structure.tree import Layer, Tree

_IDS = re.compile(
    r"(^|_)token_(ids?|index)$|^(lang|task)_to_id$|^force_words_ids$"
    r"|(^|_)(pad|padding|bos|sos|eos|unk|sep|cls|blank)_(id|idx|index|token)$"
)
_BANS = re.compile(r"suppress_tokens$|^bad_words_ids$")  # a token that is gone needs no ban
_PAIRS = {"forced_decoder_ids": 1, "sequence_bias": 0}  # the place of the ids in each pair
_BEFORE_TIMESTAMPS = "no_timestamps_token_id"  # Whisper reads every later id as a time


def token_settings(layers: Sequence[Layer], size: int) -> list[tuple[Any, Layer | None]]:
    """The configs that count the tokens of these tables. One that is not transformers' comes with its layer."""
    found: dict[int, tuple[Any, Layer | None]] = {}
    for above in (each for layer in layers for each in layer.ancestors()):
        if (config := config_of(above.module)) is not None and not owners([above]):
            found[id(config)] = config, above
    for owner in owners(layers):
        holders = list(token_holders(owner, with_vocabulary(owner, size)).values())
        table = None if holders else decoder_table(Tree(owner.module))
        if table and any(layer.module is table.module for layer in layers):  # the size goes by another name
            holders = [config_of(owner.module), vars(owner.module).get(GENERATION)]
        found |= {id(each): (each, None) for each in holders if each is not None}
    return list(found.values())


def renumber_tokens(layers: Sequence[Layer], new_ids: Mapping[int, int], size: int, journal: Journal) -> None:
    for holder, layer in token_settings(layers, size):
        values = renumbered(vars(holder), new_ids, size)
        if layer is not None:
            set_fields(layer.module, values, journal)
        for name, value in values.items() if layer is None else ():
            journal.set_attribute(holder, name, value)


def named_ids(settings: Mapping[str, Any], size: int) -> set[int]:
    """The tokens that these settings cannot do without."""
    found: set[int] = set()

    def note(index: int) -> int:
        found.add(index)
        return index

    for name, value in settings.items():
        _field(name, value, note)
    if type(last := settings.get(_BEFORE_TIMESTAMPS)) is int:
        found.update(range(last, size))
    return {index for index in found if 0 <= index < size}


def renumbered(settings: Mapping[str, Any], new_ids: Mapping[int, int], size: int) -> dict[str, Any]:
    """The settings that change. A number that was no id of the `size` tokens, such as -1, stays."""

    def new_id(index: int) -> int:
        return new_ids[index] if 0 <= index < size else index

    changed = {}
    for name, value in settings.items():
        if lost := named_ids({name: value}, size) - new_ids.keys():
            raise WorkbenchError(f"{name} needs token {min(lost)}, which is not among the ids that stay.")
        if _BANS.search(name) and isinstance(value, list | tuple):
            staying = [each for each in value if named_ids({"token_ids": each}, size) <= new_ids.keys()]
            new = _nested(type(value)(staying), new_id) if staying or not value else None
        else:
            new = _field(name, value, new_id)
        if new is not value and new != value:
            changed[name] = new
    return changed


def _field(name: str, value: Any, new_id: Callable[[int], int]) -> Any:
    if name in _PAIRS and isinstance(value, dict):
        return {_nested(ids, new_id): bias for ids, bias in value.items()}
    if name in _PAIRS and isinstance(value, list | tuple):
        return [[_nested(x, new_id) if at == _PAIRS[name] else x for at, x in enumerate(pair)] for pair in value]
    return _nested(value, new_id) if _IDS.search(name) else value


def _nested(value: Any, new_id: Callable[[int], int]) -> Any:
    if type(value) is dict:
        return {key: _nested(item, new_id) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_nested(item, new_id) for item in value)
    return new_id(value) if type(value) is int else value
