"""The replace_head edit."""

import dataclasses
from typing import Any, Self

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.integrations.fresh_heads import ClassDependent, class_dependent, is_stock_layer, library_models
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.running.trace import RunError
from workbench.model.running.training_heads import training_only_heads
from workbench.model.structure import kinds
from workbench.model.structure.heads import COUNT_NAMES, box_layers, find_heads, looks_like_detector, output_width
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, is_within
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.effects import Effects
from workbench.surgery.embeddings import follow_head
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.placement import seeded
from workbench.surgery.replacing import notes
from workbench.surgery.replacing.fresh_head import install, places_of, put_new_layer, resized
from workbench.surgery.replacing.own_head import heads_in_run, is_special, made_like, runnable_if_in_doubt
from workbench.surgery.report import Report


@dataclasses.dataclass(frozen=True, eq=False)
class ReplaceHead(Edit):
    kind = "replace_head"
    positional = ("num_classes",)
    changes_structure = True
    num_classes: int
    target: Target | None = None
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        num_classes = arguments.whole_number("num_classes", self.num_classes, low=1)
        target = None if self.target is None or self.target == "kind:head" else context.spec(self.target)
        return dataclasses.replace(self, num_classes=num_classes, target=target, seed=arguments.seed_or_new(self.seed))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        assert self.seed is not None
        tree = context.tree()
        heads = self._heads(context, tree)
        model, found = self._ask_library(heads, tree)
        result: Data
        if model is None:
            heads, runnable = self._plain(heads, context, tree)
            layers = {head.path: _blueprint(head, self.num_classes) for head in heads}
            special = self._special(heads, tree)
            made = _install(layers, special, self.num_classes, self.seed, tree, journal)
            result, remarks = {"layers": layers, "built": None} | ({"special": special} if special else {}), list[str]()
            if runnable is not None and runnable is not context:
                _require_running(runnable, heads[0])
        else:
            made, remarks = _install_fresh(found, heads, self.num_classes, self.seed, context, journal)
            layers = {path: blueprints.describe(new) or {} for path, new in made.items()}
            result = {"layers": layers, "built": model.path}
            if counts := {name: self.num_classes for name in found[0].fields if name != "num_labels"}:
                result["config"] = {model.path: counts}
        shown = [f"'{path}' is now {_short(new)}" for path, new in made.items()]
        now = context.tree().tensors
        loose = [name for name, slot in now.items() if slot.path not in made and name in tree.tensors]
        loose = [name for name in loose if now[name].tensor is not tree.tensors[name].tensor]
        shown += [f"'{name}' now has shape {tuple(now[name].tensor.shape)}" for name in loose]
        described = ", ".join(shown[:4]) + (f", and {len(shown) - 4} more" if len(shown) > 4 else "")
        report = Report(f"New head for {self.num_classes:,} classes: {described}.", [*made, *loose], result=result)
        report.notes = notes.side_effects(tree, made) + remarks
        return report

    def places(self, context: ModelContext, tree: Tree) -> list[str]:
        """The layers that `apply` would change, or its refusal."""
        heads = self._heads(context, tree)
        model, found = self._ask_library(heads, tree)
        if model is None:
            return list(
                {head.path: _blueprint(head, self.num_classes) for head in self._plain(heads, context, tree)[0]}
            )
        layers = (each for part in found for listed in places_of(part, tree).values() for each in listed)
        return list(dict.fromkeys(layer.path for layer in layers))

    def _heads(self, context: ModelContext, tree: Tree) -> list[Layer]:
        if self.target is None:
            return find_heads(tree, context.run_order(tree))
        return [tree.layer(name) for name in context.resolver(tree).select(self.target).roots]

    def _ask_library(self, heads: list[Layer], tree: Tree) -> tuple[Layer | None, list[ClassDependent]]:
        """The library's model that holds the head, and what depends on its classes. None where no library can tell."""
        models = library_models(tree)
        if heads:
            models = [each for each in models if _overlap(each, heads[0]) or not each.path]
        answers = []
        for model in models:
            try:
                found = class_dependent(model, heads)
                places = [each for part in found for listed in places_of(part, tree).values() for each in listed]
            except WorkbenchError:
                if self.target is None:
                    raise
                continue
            if places and (self.target is None or _names_all(heads, places, found)):
                answers.append((model, found))
        if len(answers) > 1 or (self.target is None and answers and _has_other_detector(answers[0][0], tree)):
            raise WorkbenchError("The model holds several models with classes. Name the one to change with target=.")
        return answers[0] if answers else (None, [])

    def _plain(self, heads: list[Layer], context: ModelContext, tree: Tree) -> tuple[list[Layer], ModelContext | None]:
        """The layers to give one output for each class, and the model with inputs if a run chose them."""
        if self.target is not None:
            return heads, None
        if looks_like_detector(tree):
            raise WorkbenchError(
                "This looks like a detector, and nothing says how its layers depend on the number of classes: they may "
                "count anchors, boxes or a no-object class. Name each layer with the number of outputs that it needs, "
                f"as in replace_head({self.num_classes}, target={heads[0].path if heads else 'class_embed'!r})."
            )
        if owner := next((each for each in configs.owners(heads[:1]) if is_stock_layer(each, heads[0])), None):
            raise WorkbenchError(
                f"Nothing in a {type(owner.module).__name__} depends on a number of classes. To give its last layer "
                f"{self.num_classes} outputs all the same, use target={heads[0].path!r}."
            )
        if (runnable := runnable_if_in_doubt(context, tree)) is not None:
            heads = heads_in_run(runnable, tree)
        if not heads:
            raise WorkbenchError("No classifier was found. Name it, as in replace_head(10, target='fc').")
        return [*heads, *training_only_heads(runnable or context, tree, heads)], runnable

    def _special(self, heads: list[Layer], tree: Tree) -> list[str]:
        return [head.path for head in heads if is_special(head, tree)]

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        edit = super().from_step(request, result, callables)
        if "layers" in result and "built" not in result:
            return _RecordedByName(edit.num_classes, edit.target, edit.seed)  # type: ignore[return-value]
        return edit

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree, count = context.tree(), arguments.whole_number("num_classes", request["num_classes"], low=1)
        if result.get("built") is None:
            _install(result["layers"], result.get("special", []), count, 0, tree, journal)
            return
        heads = [tree.layer(path) for path in result["layers"]]
        if not (found := class_dependent(tree.layer(result["built"]), heads)):
            raise WorkbenchError("This model has no classes. Build the architecture that the edit was made on.")
        _install_fresh(found, heads, count, 0, context, journal, refuse=False)

    @classmethod
    def effects(cls, request: Data, result: Data) -> Effects:
        return Effects(new_heads=result.get("layers", ()), num_classes=request.get("num_classes"))


class _RecordedByName(ReplaceHead):
    """A step that was recorded before libraries were asked. The same layers get the same weights as they did then."""

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        report = super().apply(context, journal)
        del report.result["built"]
        return report

    def _ask_library(self, heads: list[Layer], tree: Tree) -> tuple[Layer | None, list[ClassDependent]]:
        return None, []

    def _heads(self, context: ModelContext, tree: Tree) -> list[Layer]:
        return find_heads(tree) if self.target is None else super()._heads(context, tree)

    def _plain(self, heads: list[Layer], context: ModelContext, tree: Tree) -> tuple[list[Layer], ModelContext | None]:
        return (heads, None) if heads and not looks_like_detector(tree) else super()._plain(heads, context, tree)

    def _special(self, heads: list[Layer], tree: Tree) -> list[str]:
        return []


def replace_head(
    model: nn.Module,
    num_classes: int,
    *,
    target: Target | None = None,
    inputs: Any = None,
    seed: int | None = None,
    dry_run: bool = False,
) -> Report:
    """Give the model a fresh, trainable classifier. See `Workbench.replace_head`."""
    return perform_once(ReplaceHead(num_classes, target, seed), model, inputs, dry_run=dry_run)


def _require_running(runnable: ModelContext, head: Layer) -> None:
    """The user gave no example inputs, so no later check would see this."""
    try:
        runnable.trace()
    except RunError as error:
        raise WorkbenchError(
            f"'{head.path}' looks like the head, but with a new one the model fails {error.where}. Something after it "
            "depends on its width. Name the head with target=, and change the rest with replace(). Nothing was changed."
        ) from error


def _overlap(one: Layer, other: Layer) -> bool:
    return is_within(one.path, other.path) or is_within(other.path, one.path)


def _names_all(named: list[Layer], places: list[Layer], found: list[ClassDependent]) -> bool:
    """Whether a target means the whole head. Otherwise it gets just that many outputs, as a language model's does."""
    if found[0].counts_tokens and any(kinds.is_embedding(each.module) for each in found[0].owner.walk()):
        return any(is_within(found[0].owner.path, each.path) for each in named)
    scoring = [place for place in places if any(kinds.is_quantizable(each.module) for each in place.walk())]
    covers = all(any(_overlap(place, each) for each in named) for place in scoring)
    return covers and all(any(_overlap(place, each) for place in places) for each in named)


def _has_other_detector(model: Layer, tree: Tree) -> bool:
    return bool(model.path) and any(not is_within(each.path, model.path) for each in box_layers(tree))


def _install_fresh(
    found: list[ClassDependent],
    heads: list[Layer],
    count: int,
    seed: int,
    context: ModelContext,
    journal: Journal,
    *,
    refuse: bool = True,
) -> tuple[dict[str, nn.Module], list[str]]:
    remarks = follow_head(heads, count, seed, context, journal, refuse=refuse) if found[0].counts_tokens else []
    tree, made = context.tree(), dict[str, nn.Module]()
    if found[0].counts_tokens:
        _untie([each for head in heads for each in tree.layer(head.path).walk()], tree, journal)
    for part in found:
        made |= install(part, count, seed, tree, journal)
    return made, remarks


def _blueprint(head: Layer, num_classes: int) -> blueprints.Blueprint:
    return _for_headless(head, num_classes) if isinstance(head.module, nn.Identity) else resized(head, num_classes)


def _for_headless(head: Layer, num_classes: int) -> blueprints.Blueprint:
    """A timm model made with `num_classes=0` has an Identity there, and keeps the width in an attribute."""
    owners = [above.module for above in head.ancestors()]
    sizes = [getattr(owner, name, None) for name in ("head_hidden_size", "num_features") for owner in owners[::-1]]
    width = next((size for size in sizes if isinstance(size, int)), None)
    if width is None:
        raise WorkbenchError(f"'{head.path}' is an Identity of unknown width. Use replace() with an nn.Linear.")
    siblings = list(owners[0].children())
    flattens_later = any(isinstance(each, nn.Flatten) for each in siblings[siblings.index(head.module) :])
    if getattr(owners[0], "use_conv", flattens_later):
        return {"layer": "Conv2d", "arguments": {"in_channels": width, "out_channels": num_classes, "kernel_size": 1}}
    return {"layer": "Linear", "arguments": {"in_features": width, "out_features": num_classes}}


def _install(
    layers: Data, special: list[str], num_classes: int, seed: int, tree: Tree, journal: Journal
) -> dict[str, nn.Module]:
    made: dict[str, nn.Module] = {}
    by_old: dict[int, nn.Module] = {}
    for path, blueprint in layers.items():
        head = tree.layer(path)
        if id(head.module) not in by_old:
            with seeded(seed, path):
                new = blueprints.build(blueprint)
            by_old[id(head.module)] = made_like(head.module, new) if path in special else new
        made[path] = by_old[id(head.module)]
        put_new_layer(head, made[path], tree, journal)
    heads = [tree.layer(path) for path in layers]
    for width in dict.fromkeys(map(_width, heads)):
        _update_counts([head for head in heads if _width(head) == width], width, num_classes, journal)
    _untie(heads, tree, journal)
    return made


def _untie(heads: list[Layer], tree: Tree, journal: Journal) -> None:
    for head in heads:
        if any(not is_within(s.path, head.path) for slot in head.tensors for s in tree.aliases[id(slot.tensor)]):
            configs.untie_embeddings(head, journal)


def _width(head: Layer) -> int:
    return 0 if isinstance(head.module, nn.Identity) else output_width(head.module)


def _update_counts(heads: list[Layer], old: int, new: int, journal: Journal) -> None:
    """The class counts in attributes and configs, which the model's own loss and `save_pretrained` rely on."""
    for owner in (above.module for head in heads for above in head.ancestors()):
        for name in COUNT_NAMES:
            if type(vars(owner).get(name)) is int and vars(owner)[name] == old != new:
                journal.set_attribute(owner, name, new)
    configs.follow_size(heads, old, new, journal, COUNT_NAMES, refuse=False)


def _short(layer: nn.Module) -> str:
    shape = getattr(layer, "weight").shape  # noqa: B009  # it may be computed
    sizes = f"{shape[0]}, {shape[1]}" if kinds.is_embedding(layer) else f"{shape[1]} → {output_width(layer)}"
    return f"{type(layer).__name__}({sizes})"
