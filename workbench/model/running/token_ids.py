"""Which tables token ids index, and running a model with a chosen id."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.base.torch_private import pytree
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.observing import observing
from workbench.model.running.renumbering import is_integral, map_ids
from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, unwrap
from workbench.tensors.batches import named_tensors

LookedUpIds = dict[
    int, list[Tensor]
]  # the indices of each lookup, by the id of the table; labels, by the number of classes

_LOSSES = (nn.functional.cross_entropy, nn.functional.nll_loss)
_NOT_TOKENS = re.compile(r"mask|label|position|type")
_TOKEN_TABLE = re.compile(r"(?!.*(pos|type)).*(token|word|wte)", re.I)
# The positions and names of the table and of the indices among each function's arguments.
_LOOKUPS: dict[Callable[..., Any], tuple[tuple[int, str], tuple[int, str]]] = {
    nn.functional.embedding: ((1, "weight"), (0, "input")),
    nn.functional.embedding_bag: ((1, "weight"), (0, "input")),
    Tensor.__getitem__: ((0, ""), (1, "")),
    Tensor.index_select: ((0, ""), (2, "index")),
    torch.index_select: ((0, "input"), (2, "index")),
}


def stated_layer(tree: Tree, method: str, module: nn.Module | None = None) -> Layer | None:
    """What an accessor of transformers, such as `get_input_embeddings`, returns for the model or a part of it."""
    try:
        found = getattr(tree.root.module if module is None else module, method)()
        return tree.layers[tree.places[id(unwrap(found))][0]]
    except (AttributeError, NotImplementedError, KeyError):  # it has no such accessor, or no such layer
        return None


def is_table(layer: Layer | None) -> TypeGuard[Layer]:
    return layer is not None and kinds.is_embedding(layer.module) and "weight" in layer.module._parameters


def decoder_table(tree: Tree) -> Layer | None:
    """The embedding that the model says reads the tokens that its head scores."""
    decoder = stated_layer(tree, "get_decoder")
    tables = (stated_layer(tree, "get_input_embeddings", each.module) for each in (decoder, tree.root) if each)
    return next(filter(is_table, tables), None)


def other_token_tables(
    context: ModelContext, tree: Tree, layers: list[Layer], size: int, *, declared: bool
) -> list[str]:
    """The names of the tensors, beyond those of `layers`, that the ids of the first layer's tokens index too.

    They are as long as that embedding, or longer and still short of `size`. With `declared`, the embeddings that the
    parts of the model call their input embeddings count, as an encoder's and a decoder's do.
    """
    main = layers[0].module.get_parameter("weight")
    taken, rows = {id(slot.tensor) for layer in layers for slot in layer.tensors}, len(main)
    slots = {
        key: slot
        for key, (slot, *_) in tree.aliases.items()
        if key not in taken and slot.tensor.ndim and not kinds.is_quantizable(slot.module)
        if len(slot.tensor) == rows or (kinds.is_embedding(slot.module) and rows < len(slot.tensor) < size)
    }
    if not slots:
        return []
    known = {id(main)}
    inside = next(
        (each for each in reversed(layers[0].ancestors()) if hasattr(each.module, "get_input_embeddings")), None
    )
    for part in inside.walk() if declared and inside else ():
        if (table := stated_layer(tree, "get_input_embeddings", part.module)) and is_table(table):
            known |= {id(table.module.weight)} if len(table.module.get_parameter("weight")) == rows else set()
    for example in _examples(context, rows):
        if (found := with_token(tree, example, known, rows - 1)) is not None:
            known |= found[1]
            break
    else:  # no run shows it, so names are all there is
        named = {key for key, (slot, *_) in tree.aliases.items() if _TOKEN_TABLE.match(slot.path)}
        known |= {key for key in named & slots.keys() if kinds.is_embedding(slots[key].module) and named & known}
    return [slot.name for key, slot in slots.items() if key in known]


def _examples(context: ModelContext, rows: int) -> Iterator[Example]:
    if context.example is not None:
        yield context.example
        return
    ids = torch.arange(3, 7, device="cpu")[None] % max(rows - 1, 1)
    yield Example(ids)
    yield Example({"input_ids": ids, "decoder_input_ids": ids})


def with_token(tree: Tree, example: Example, tables: set[int], token: int) -> tuple[Example, set[int]] | None:
    """The example with this token in each input that feeds one of the `tables`, and all tables that look it up there.

    None if the model does not run, or no input is seen to feed them.
    """
    before: LookedUpIds = {}
    if run_with_lookups(tree, example, before) is not None:
        return None
    named, spec = pytree.tree_flatten_with_path(example.plain_inputs)
    leaves, reached = [leaf for _, leaf in named], set[int]()
    for at, (path, leaf) in enumerate(named):
        is_ids = isinstance(leaf, Tensor) and leaf.dtype in (torch.int32, torch.int64) and leaf.numel()
        if not is_ids or _NOT_TOKENS.search(pytree.keystr(path)) or tables <= reached:
            continue
        ids = leaf.clone(memory_format=torch.contiguous_format)
        others = (ids.view(-1) != token).nonzero().flatten()
        ids.view(-1)[others[-1:]] = token
        trial = [ids if index == at else each for index, (_, each) in enumerate(named)]
        after: LookedUpIds = {}
        # A failure does not matter: the lookups up to it count.
        run_with_lookups(tree, Example(pytree.tree_unflatten(trial, spec), example.forward), after)
        following = {
            key
            for key in after.keys() & tree.aliases.keys()
            if _count(after[key], token) > _count(before.get(key, []), token)
        }
        if following & tables:
            leaves[at], reached = ids, reached | following
    return (Example(pytree.tree_unflatten(leaves, spec), example.forward), reached) if reached else None


def token_inputs(tree: Tree, example: Example, keys: set[int]) -> dict[str, bool]:
    """For each integer tensor of the inputs, by name, whether its values reach the lookups with these `keys`.

    Empty if the run does not get as far as one of them.
    """
    before: LookedUpIds = {}
    run_with_lookups(tree, example, before)
    found = {}
    for name, ids in named_tensors(example.inputs) if keys & before.keys() else ():
        if is_integral(ids) and ids.numel():
            token, after = abs(max(int(ids.flatten()[0]), 0) - 1), LookedUpIds()
            inputs = map_ids(functools.partial(torch.full_like, fill_value=token), example.inputs, [name])
            run_with_lookups(tree, Example(inputs, example.forward), after)
            found[name] = any(_count(after.get(key, []), token) > _count(before.get(key, []), token) for key in keys)
    return found


def _count(lookups: list[Tensor], token: int) -> int:
    return sum(int((indices == token).sum()) for indices in lookups)


def run_with_lookups(tree: Tree, example: Example, lookups: LookedUpIds) -> Exception | None:
    """Run the model, and add its lookups to `lookups`. Returns what it raised."""
    try:
        with observing(tree.model), _LookupRecorder(tree, lookups):
            example.call(tree.root.module)
    except Exception as error:
        return error
    return None


class _LookupRecorder(TorchFunctionMode):
    def __init__(self, tree: Tree, lookups: LookedUpIds) -> None:
        super().__init__()
        self._tables, self._lookups = tree.aliases, lookups

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES and len(args) > 1 and is_integral(args[1]) and not args[1].is_meta:
            self._lookups.setdefault(args[0].shape[args[0].ndim > 1], []).append(args[1].clone())
        if func in _LOOKUPS:
            table, indices = (args[at] if at < len(args) else kwargs.get(name) for at, name in _LOOKUPS[func])
            indices = indices[0] if isinstance(indices, tuple) and indices else indices
            is_lookup = isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.int64)
            if is_lookup and id(table) in self._tables and not indices.is_meta and indices.numel():
                self._lookups.setdefault(id(table), []).append(indices.clone())
                is_rows = func not in (Tensor.index_select, torch.index_select) or args[1:2] == (0,)
                if is_rows and int(indices.max()) >= len(table):  # on a GPU, the lookup would end the CUDA context
                    raise IndexError(f"'{self._tables[id(table)][0].name}' has no row {int(indices.max())}")
        return func(*args, **kwargs)
