"""Following one size that an edit has changed: the vocabulary, the classes, the input channels."""

from collections.abc import Collection, Sequence
from typing import Any

from workbench.integrations.configs import generation
from workbench.integrations.configs.building import Architecture, reloaded_config
from workbench.integrations.configs.fields import (
    GENERATION,
    config_of,
    fields,
    holder_of,
    is_transformers,
    nested,
    owners,
    set_fields,
)
from workbench.integrations.configs.search import adopt, search
from workbench.model.journal import Journal
from workbench.model.structure.tree import Layer, Tree, join

_TIED = "tie_word_embeddings"


def follow_size(
    layers: Sequence[Layer], old: int, new: int, journal: Journal, names: Collection[str] = (), *, refuse: bool = True
) -> list[str]:
    """Update the configs around layers that have just gone from one size to another. Returns notes.

    `names` are the fields that usually hold such a size. Without them, a config changes only if all shapes then fit.
    With `refuse`, it is an error to cut off a token that the model needs.
    """
    notes = []
    for above in dict.fromkeys(each for layer in layers for each in layer.ancestors()):
        if (config := config_of(above.module)) is not None and not owners([above]):
            held = [name for name, value in fields(config).items() if type(value) is int and value == old]
            set_fields(above.module, {name: new for name in held if name.rpartition(".")[2] in names}, journal)
    for owner in owners(layers) if old != new else ():
        vocabularies = with_vocabulary(owner, old)
        _follow(owner, old, new, journal, names)
        if shrunk := {key: each for key, each in with_vocabulary(owner, new).items() if key in vocabularies}:
            notes += generation.drop_token_ids(token_holders(owner, shrunk), range(new, old), journal, refuse=refuse)
    return notes


def set_count(owner: Layer, names: Collection[str], count: int, journal: Journal) -> None:
    """Set the fields that hold the number of classes. The labels keep their names if there are as many as before."""
    stale = [name for name in names if getattr(*holder_of(owner.module, name)) != count]
    set_fields(owner.module, dict.fromkeys(stale, count), journal)


def drop_tokens(head: Layer, old: int, new: int, journal: Journal, *, refuse: bool) -> list[str]:
    """Before a head that no embedding reads back, as in CTC, goes from `old` to `new` tokens. Returns notes."""
    (owner,) = owners([head])
    holders = token_holders(owner, with_vocabulary(owner, old))
    return generation.drop_token_ids(holders, range(new, old), journal, refuse=refuse)


def _follow(owner: Layer, old: int, new: int, journal: Journal, names: Collection[str]) -> None:
    ours, config = Architecture(owner.module), config_of(owner.module)
    present = fields(config) | ({"num_labels": config.num_labels} if is_transformers(config) else {})
    choices: dict[str, list[Any]] = {name: [old, new] for name, v in present.items() if type(v) is int and v == old}
    likely = [name for name in choices if name.rpartition(".")[2] in names]
    if present.get("out_channels", 0) is None:  # it defaults to in_channels, so it may have to be spelled out
        choices = {"out_channels": [None, old, new], **choices}  # first, or in_channels would stand in for it
    start = [*likely, "out_channels"] if "in_channels" in likely and present.get("out_channels") is None else likely
    found = search(owner, choices, lambda built: len(ours.resized(built)), start, likely)
    if names or found.distance == 0:
        update = adopt(owner, found, lambda path, name, before, after: (before, after) == (old, new))
        inside = {join(owner.path, path).rstrip("."): each.module for path, each in Tree(owner.module).layers.items()}
        for path, values in update.values.items():
            set_fields(inside[path], values, journal)
        for path, sizes in update.sizes.items():
            for name, size in sizes.items():
                journal.set_attribute(inside[path], name, size)


def with_vocabulary(owner: Layer, size: int) -> dict[str, Any]:
    """Each config in the model that has this many tokens, by the name that a user would type."""
    found: dict[int, tuple[str, Any]] = {}
    for layer in owner.walk():
        config = config_of(layer.module)
        for prefix, each in nested(config) if is_transformers(config) else ():
            if vars(each).get("vocab_size") == size:
                found.setdefault(id(each), (f"{layer.path}.config.{prefix}".strip("."), each))
    return dict(found.values())


def token_holders(owner: Layer, shrunk: dict[str, Any]) -> dict[str, Any]:
    """The outer config and the generation settings count the decoder's tokens, which an encoder may not share."""
    model: Any = owner.module
    if not any(each is model.config.get_text_config(decoder=True) or each is model.config for each in shrunk.values()):
        return shrunk
    outer = {f"{owner.path}.config".lstrip("."): model.config, GENERATION: vars(model).get(GENERATION)}
    return shrunk | {name: each for name, each in outer.items() if each is not None}


def untie_embeddings(layer: Layer, journal: Journal) -> None:
    """For a head or an embedding that now has a weight of its own. transformers would otherwise tie them again."""
    for above in layer.ancestors():
        if (config := config_of(above.module)) is None:
            continue
        values = {name: False for name, tied in fields(config).items() if name.rpartition(".")[2] == _TIED and tied}
        if values and is_transformers(config):
            # T5 overrules this field on loading, and takes it to mean that the decoder's output is not scaled.
            loaded = fields(reloaded_config(above.module, values))
            values = {name: False for name in values if not loaded.get(name)}
        set_fields(above.module, values, journal)
