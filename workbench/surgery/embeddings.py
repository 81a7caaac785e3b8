"""The edit that resizes an embedding, with the head that scores its tokens."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.torch_private import pytree
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.journal.growing import grow
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example
from workbench.model.running.token_ids import decoder_table, other_token_tables, stated_layer
from workbench.model.state.held_rows import FROZEN_ROWS
from workbench.model.state.lora_layer import LoRA, lora_of
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads, output_width
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Slot, Tree
from workbench.surgery import parts
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.freezing_rows import set_frozen_rows, untrained_rows
from workbench.surgery.new_layers.blueprints import MAX_ELEMENTS
from workbench.surgery.report import Report

SIZE_NAMES = ("vocab_size", "decoder_vocab_size", "num_tokens", "ntoken", "ntokens", "n_vocab", "num_embeddings")
_NOT_FOR_TOKENS = re.compile(r"(^|_)(pos|positions?|positional|wpe|query|queries|rel|relative|bias)($|_)")
_SPREAD = 0.01  # of the old rows' own: enough to tell new tokens apart, too little to lift their scores


@dataclasses.dataclass(frozen=True, eq=False)
class ResizeEmbedding(Edit):
    kind = "resize_embedding"
    positional = ("num_tokens",)
    changes_structure = True
    num_tokens: int
    target: Target | None = None
    train_new: bool = False
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        return dataclasses.replace(
            self,
            num_tokens=arguments.whole_number("num_tokens", self.num_tokens, low=1),
            target=None if self.target is None else context.spec(self.target),
            train_new=arguments.flag("train_new", self.train_new),
            seed=arguments.seed_or_new(self.seed),
        )

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        tree = context.tree()
        embedding = find_embedding(context, self.target, tree)
        old, new = len(embedding.module.get_parameter("weight")), self.num_tokens
        if old == new:
            return Report(f"Nothing changed: '{embedding.path}' has {old:,} rows already.", result={"layers": []})
        layers = vocabulary_layers(embedding, tree)
        tables = other_token_tables(context, tree, layers, new, declared=self.target is None)
        names, notes, paths = self._resize_all(layers, tables, tree, journal, refuse=True)
        report = Report(f"Resized {quoted(paths)} from {old:,} to {new:,} tokens.", names, notes)
        report.result = {
            "layers": [layer.path for layer in layers],
            "from": old,
            **({"tables": tables} if tables else {}),
        }
        if new > old and not self.train_new and not embedding.module.get_parameter("weight").requires_grad:
            report.notes.append("The new rows are frozen like the old. To train them alone, use train_new=True.")
        return report

    def _resize_all(
        self, layers: list[Layer], tables: list[str], tree: Tree, journal: Journal, *, refuse: bool
    ) -> tuple[list[str], list[str], list[str]]:
        """`tables` names further tensors that token ids index. Returns the tensors' names, notes, and the layers."""
        names, notes, paths = [], [], []
        for old, (group, bare) in tables_by_size(layers, tables, tree).items():
            group = parts.each_once(group)
            holders = [*group, *(tree.layers[slot.path] for slot in bare)]
            names += self._resize(group, bare, old, tree, journal)
            notes += configs.follow_size(holders, old, self.num_tokens, journal, SIZE_NAMES, refuse=refuse)
            paths += [each.path for each in group] + [slot.name for slot in bare]
        return names, notes, paths

    def _resize(self, layers: list[Layer], bare: list[Slot], old: int, tree: Tree, journal: Journal) -> list[str]:
        new = self.num_tokens
        for layer in layers:
            if (padding := getattr(layer.module, "padding_idx", None)) is not None and padding >= new:
                raise WorkbenchError(f"'{layer.path}' pads with token {padding}, which {new:,} tokens would cut off.")
        tensors = token_axes(layers, old, tree) | {slot.tensor: 0 for slot in bare}
        for tensor, axis in tensors.items():
            name, slot = tree.first_name(tensor), tree.aliases[id(tensor)][0]
            if tensor.numel() // old * new > MAX_ELEMENTS:
                raise WorkbenchError(f"With {new:,} tokens, '{name}' would have over {MAX_ELEMENTS:,} values.")
            by_rows = axis == 0 and slot.is_parameter and (self.train_new or FROZEN_ROWS.of(tree, tensor) is not None)
            untrained = untrained_rows(tree, tensor) if by_rows else None
            if new < old:
                journal.keep(tensor, {axis: range(new)})
            else:
                grow(tensor, axis, self._new_entries(tensor, axis, name, isinstance(slot.module, LoRA)), journal)
            if untrained is not None:
                fresh = untrained.new_full((max(new - old, 0),), not (self.train_new or tensor.requires_grad))
                set_frozen_rows(tensor, torch.cat([untrained[:new], fresh]), journal)
        update_sizes(layers, old, new, journal)
        return [tree.first_name(tensor) for tensor in tensors]

    def _new_entries(self, tensor: Tensor, axis: int, name: str, is_update: bool) -> Tensor:
        """Near the mean of the old ones, so that a new token scores about as the average token does."""
        shape = list(tensor.shape)
        shape[axis] = self.num_tokens - shape[axis]
        if is_update or tensor.is_meta or not tensor.is_floating_point():
            return tensor.new_zeros(shape)
        spread, mean = torch.std_mean(tensor.detach().float(), axis, correction=0, keepdim=True)
        generator = torch.Generator().manual_seed(arguments.seed_for(self.seed or 0, name))
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return mean + noise.to(mean.device) * spread * _SPREAD

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree, edit = context.tree(), cls.from_step({**request, "target": None}, result, callables).resolve(context)
        layers = [tree.layer(path) for path in result["layers"]]
        if layers and _rows(layers[0]) != edit.num_tokens:
            edit._resize_all(layers, result.get("tables", []), tree, journal, refuse=False)


def follow_head(
    heads: list[Layer], num_tokens: int, seed: int, context: ModelContext, journal: Journal, *, refuse: bool
) -> list[str]:
    """For a head whose classes are tokens: resize the embeddings that read them back, if any, and the vocabulary."""
    tree = context.tree()
    head = next(each for head in heads for each in reversed(list(head.walk())) if kinds.is_quantizable(each.module))
    if (old := output_width(head.module)) == num_tokens:
        return []
    model = Tree(configs.owners([head])[0].module)
    stated = decoder_table(model)
    if stated is None or _rows(stated) != old:  # as with CTC
        return configs.drop_tokens(head, old, num_tokens, journal, refuse=refuse)
    layers = [tree.layers[tree.places[id(each.module)][0]] for each in vocabulary_layers(stated, model)]
    tables = other_token_tables(context, tree, layers, num_tokens, declared=True)
    edit = ResizeEmbedding(num_tokens, seed=seed)
    _, notes, _ = edit._resize_all(parts.each_once([*layers, head]), tables, tree, journal, refuse=refuse)
    return [
        f"A language model's classes are its tokens, so '{layers[0].path}' went from {old:,} to {num_tokens:,} rows. "
        f"To change the head alone, use target={head.path!r}.",
        *notes,
    ]


def _rows(embedding: Layer) -> int:
    return len(embedding.module.get_parameter("weight"))


def find_embedding(context: ModelContext, target: Target | None, tree: Tree, verb: str = "resize") -> Layer:
    return _main_embedding(context, tree, verb) if target is None else _named_embedding(context, target, tree)


def _embeddings(layers: Any) -> list[Layer]:
    found = [each for each in layers if kinds.is_embedding(each.module) and "weight" in each.module._parameters]
    return list({id(each.module.weight): each for each in reversed(found)}.values())[::-1]


def _takes_only_floats(example: Example | None) -> bool:
    """Masks aside, as with audio or images. A table is then one of positions, queries or codes."""
    if example is None or example.forward:
        return False
    named = pytree.tree_flatten_with_path(
        dict(example.inputs) if isinstance(example.inputs, Mapping) else example.inputs
    )
    leaves = [leaf for path, leaf in named[0] if "mask" not in pytree.keystr(path)]
    return all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)


def _main_embedding(context: ModelContext, tree: Tree, verb: str) -> Layer:
    if (stated := stated_layer(tree, "get_input_embeddings")) and _embeddings([stated]):
        return stated
    if not (tables := _embeddings(tree.layers.values())):
        raise WorkbenchError(f"The model has no embedding to {verb}.")
    found = [each for each in tables if not _NOT_FOR_TOKENS.search(each.name)]
    if not found or _takes_only_floats(context.example):
        raise WorkbenchError(
            f"The model has no token embedding. To {verb} {quoted(each.path for each in tables)}, name it as target."
        )
    if len(found) > 1:
        tied = [each for each in found if any(kinds.is_linear(s.module) for s in tree.aliases[id(each.module.weight)])]
        if len(tied) != 1:
            raise WorkbenchError(f"The model has the embeddings {quoted(e.path for e in found)}. Name one as target.")
        return tied[0]
    return found[0]


def _named_embedding(context: ModelContext, target: Target, tree: Tree) -> Layer:
    selection = context.resolver(tree).select(target)
    found = _embeddings(tree.layers[slot.path] for slot in selection._slots())
    if len(found) != 1:
        held = quoted(each.path for each in found) or "none"
        raise WorkbenchError(f"The target must hold one embedding, but {quoted(selection.roots)} holds {held}.")
    return found[0]


def vocabulary_layers(embedding: Layer, tree: Tree) -> list[Layer]:
    """The embedding, what is tied to it, and a head with one output for each of its tokens."""
    weight = embedding.module.get_parameter("weight")
    stated_input, stated_output = decoder_table(tree), stated_layer(tree, "get_output_embeddings")
    heads = [] if stated_input or _NOT_FOR_TOKENS.search(embedding.name) else find_heads(tree)
    if stated_output:  # its last linear layer, should an edit have made several of it
        heads = [each for each in stated_output.walk() if kinds.is_linear(each.module)][-1:]
    heads = [head for head in heads if kinds.is_linear(head.module) and output_width(head.module) == len(weight)]
    if stated_input is not None and stated_input.module.weight is not weight:
        heads = []
    return parts.each_once([embedding, *(tree.layers[slot.path] for slot in tree.aliases[id(weight)]), *heads])


def tables_by_size(layers: list[Layer], tables: list[str], tree: Tree) -> dict[int, tuple[list[Layer], list[Slot]]]:
    """The layers, with those of the named `tables`. A table that is no embedding's weight is listed apart."""
    by_size: dict[int, tuple[list[Layer], list[Slot]]] = {_rows(layers[0]): (list(layers), [])}
    for name in tables:
        if (slot := tree.tensors.get(name)) is None or not slot.tensor.ndim:
            raise WorkbenchError(f"The model has no table {name!r}.")
        group, bare = by_size.setdefault(len(slot.tensor), ([], []))
        if kinds.is_embedding(slot.module):
            group += vocabulary_layers(tree.layers[slot.path], tree)
        else:
            bare.append(slot)
    return by_size


def token_axes(layers: list[Layer], count: int, tree: Tree) -> dict[Tensor, int]:
    """Each tensor with an entry for each token, and the axis that they run along."""
    found: dict[Tensor, int] = {}
    for layer in layers:
        module, is_embedding = layer.module, kinds.is_embedding(layer.module)
        for slot in layer.tensors:
            axis = int(slot.key == "weight" and kinds.is_transposed_linear(module))
            if slot.tensor.ndim and slot.tensor.shape[axis] == count:
                found[slot.tensor] = axis
        if (lora := lora_of(module)) is not None:
            found[lora.A if is_embedding else lora.B] = int(is_embedding)
        for above in () if is_embedding else layer.ancestors():  # a bias that is added after the head
            for slot in above.tensors:
                if "bias" in slot.key and slot.tensor.numel() == count and count in slot.tensor.shape:
                    found[slot.tensor] = slot.tensor.shape.index(count)
    return found


def update_sizes(layers: list[Layer], old: int, new: int, journal: Journal) -> None:
    for layer in layers:
        above = [(each.module, SIZE_NAMES) for each in layer.ancestors()]
        for module, names in [(layer.module, ("num_embeddings", "out_features", "nf")), *above]:
            for name in names:
                if type(value := vars(module).get(name)) is int and value == old:
                    journal.set_attribute(module, name, new)


def resize_embedding(
    model: nn.Module,
    num_tokens: int,
    *,
    target: Target | None = None,
    train_new: bool = False,
    inputs: Any = None,
    seed: int | None = None,
    dry_run: bool = False,
) -> Report:
    """Give an embedding, and the head for its tokens, another number of rows. See `Workbench.resize_embedding`."""
    return perform_once(ResizeEmbedding(num_tokens, target, train_new, seed), model, inputs, dry_run=dry_run)
