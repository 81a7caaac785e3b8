"""The parts of a model that know its token ids, and cutting them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.integrations.configs import token_ids as settings
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.token_ids import decoder_table, other_token_tables, stated_layer
from workbench.model.structure import kinds
from workbench.model.structure.heads import output_width
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree
from workbench.surgery import parts
from workbench.surgery.embeddings import (
    SIZE_NAMES,
    find_embedding,
    tables_by_size,
    token_axes,
    update_sizes,
    vocabulary_layers,
)

_LOW = 8  # code often spells out the first few special ids, so they keep their numbers
_POSITIONS = re.compile(r"pos", re.I)


@dataclasses.dataclass(frozen=True)
class TokenTables:
    """`layers` are the embeddings, the main one first, and the heads. `bare` names other tensors that ids index."""

    tree: Tree
    layers: list[Layer]
    bare: list[str]

    @classmethod
    def find(cls, context: ModelContext, target: Target | None) -> Self:
        tree = context.tree()
        layers = vocabulary_layers(embedding := find_embedding(context, target, tree, "trim"), tree)
        size = len(embedding.module.get_parameter("weight"))
        others = other_token_tables(context, tree, layers, size, declared=target is None)
        layers, bare = tables_by_size(layers, others, tree)[size]
        found = cls(tree, parts.each_once(layers), [slot.name for slot in bare])
        if found.has_head:
            return dataclasses.replace(found, layers=parts.each_once([*layers, *_further_heads(tree, layers, size)]))
        head, reader = stated_layer(tree, "get_output_embeddings"), decoder_table(tree)
        if head and reader and id(reader.module.weight) in found.keys:
            raise WorkbenchError(
                f"'{head.path}' scores the tokens of '{embedding.path}', but it has no weight with a row for each of "
                f"the {size:,}, so it cannot be cut alike."
            )
        return found

    @property
    def size(self) -> int:
        return len(self.layers[0].module.get_parameter("weight"))

    @property
    def has_head(self) -> bool:
        return not all(kinds.is_embedding(layer.module) for layer in self.layers)

    @property
    def axes(self) -> dict[Tensor, int]:
        """Each tensor with an entry for each token, and the axis that they run along."""
        found = token_axes(self.layers, self.size, self.tree) | {self.tree.tensors[n].tensor: 0 for n in self.bare}
        wrappers = [layer.parent for layer in self.layers if layer.parent and layer.name == "base_layer"]  # peft's
        for slot in (slot for wrapper in wrappers for slot in wrapper.parameters()):
            if slot.tensor.shape.count(self.size) == 1:
                found.setdefault(slot.tensor, slot.tensor.shape.index(self.size))
        return found

    @property
    def keys(self) -> set[int]:
        """Of the lookups that token ids reach. With a head, labels are token ids too."""
        return {*map(id, self.axes), *[self.size] * self.has_head}

    @property
    def configs(self) -> list[Any]:
        return [holder for holder, _ in configs.token_settings(self._holders, self.size)]

    @property
    def _holders(self) -> list[Layer]:
        return [*self.layers, *(self.tree.layers[self.tree.tensors[name].path] for name in self.bare)]

    def _modules(self) -> Iterator[nn.Module]:
        """Those whose attributes mean these tokens: the nearest embeddings, below or around them, include ours."""
        ours = {each for layer in self._holders for each in (layer, *layer.ancestors())}
        tables = [layer for layer in self.tree.layers.values() if kinds.is_embedding(layer.module)]
        any_table = ours | {each for layer in tables for each in (layer, *layer.ancestors())}
        for layer in parts.each_once(self.tree.layers.values()):
            if next(each for each in (layer, *layer.ancestors()) if each in any_table) in ours:
                yield layer.module

    def needed_ids(self) -> set[int]:
        """The ids that the model or its configs name, and those that hold them in place."""
        found = set[int]().union(*(settings.named_ids(vars(e), self.size) for e in (*self.configs, *self._modules())))
        fixed = [index for index in found if index < _LOW]
        # RoBERTa and its kin count positions from the padding id, so that must keep its number.
        padding = getattr(self.layers[0].module, "padding_idx", None)
        for layer in self.tree.layers.values() if type(padding) is int else ():
            if _POSITIONS.search(layer.name) and vars(layer.module).get("padding_idx") == padding:
                fixed.append(padding)  # type: ignore[arg-type]
        return found | set(range(max(fixed, default=-1) + 1))

    def cut(self, kept: Sequence[int], journal: Journal) -> list[str]:
        """Returns the names of the tensors."""
        size, axes, new_ids = self.size, self.axes, {old: new for new, old in enumerate(kept)}
        configs.renumber_tokens(self._holders, new_ids, size, journal)
        for module in self._modules():
            for name, value in settings.renumbered(vars(module), new_ids, size).items():
                journal.set_attribute(module, name, value)
        for tensor, axis in axes.items():
            journal.keep(tensor, {axis: kept})
        update_sizes(self.layers, size, len(kept), journal)
        configs.follow_size(self._holders, size, len(kept), journal, SIZE_NAMES, refuse=False)
        return [self.tree.first_name(tensor) for tensor in axes]


def _further_heads(tree: Tree, known: list[Layer], size: int) -> list[Layer]:
    """Such as a second head, or an adapter on the first. A layer inside a block may have that width by chance."""
    beside = {layer.parent for layer in known if kinds.is_linear(layer.module)}
    linears = [
        e for e in tree.layers.values() if kinds.is_linear(e.module) and (e.parent in beside or "head" in e.path)
    ]
    return [] if is_hidden_width(tree, size) else [layer for layer in linears if output_width(layer.module) == size]


def is_hidden_width(tree: Tree, size: int) -> bool:
    """If so, that many outputs need not be the scores of tokens."""
    modules = (e.module for e in tree.layers.values() if kinds.is_linear(e.module) or kinds.is_embedding(e.module))
    return any(vars(each).get(name) == size for each in modules for name in ("in_features", "nx", "embedding_dim"))
