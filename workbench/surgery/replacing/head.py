"""The replace_head edit."""

import dataclasses
from typing import Any, Self

from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads, output_width
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, is_within
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.replacing import blueprints, notes
from workbench.surgery.replacing.fitting import put_in_place, seeded
from workbench.surgery.report import Report
from workbench.tensors.deferred import Given, deferred_of

_COUNTS = ("num_classes", "num_labels", "n_classes")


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
        try:
            target = context.spec("kind:head" if self.target is None else self.target)
        except WorkbenchError as error:
            hint = " Name the classifier, as in replace_head(10, target='fc')." if self.target is None else ""
            raise WorkbenchError(f"{error}{hint}") from error
        target = None if target == "kind:head" else target
        return dataclasses.replace(self, num_classes=num_classes, target=target, seed=arguments.seed_or_new(self.seed))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        assert self.seed is not None
        tree = context.tree()
        if self.target is None:
            heads = find_heads(tree)
        else:
            heads = [tree.layer(name) for name in context.resolver(tree).select(self.target).roots]
        layers = {head.path: _blueprint(head, self.num_classes) for head in heads}
        made = _install(layers, self.num_classes, self.seed, tree, journal)
        described = ", ".join(f"'{path}' is now {_short(new)}" for path, new in made.items())
        report = Report(
            f"New head for {self.num_classes:,} classes: {described}.", list(made), result={"layers": layers}
        )
        report.notes = notes.side_effects(tree, made)
        return report

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        _install(result["layers"], request["num_classes"], 0, context.tree(), journal)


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


def _blueprint(head: Layer, num_classes: int) -> blueprints.Blueprint:
    old: Any = head.module
    if isinstance(old, nn.Identity):
        return _for_headless(head, num_classes)
    if not kinds.is_quantizable(old) or getattr(old, "transposed", False):
        raise WorkbenchError(f"'{head.path}' is a {type(old).__name__}. A head must be a linear or conv layer.")
    if nn.parameter.is_lazy(old.weight):
        raise WorkbenchError(f"'{head.path}' is lazy, so its input width is unknown. Run the model once first.")
    bias = old.bias is not None
    if kinds.is_linear(old):
        width = old.weight.shape[kinds.input_axis(old)]
        return {"layer": "Linear", "arguments": {"in_features": width, "out_features": num_classes, "bias": bias}}
    options = {name: getattr(old, name) for name in ("in_channels", "kernel_size", "stride", "padding", "dilation")}
    return {
        "layer": f"Conv{len(old.kernel_size)}d",
        "arguments": {**options, "out_channels": num_classes, "bias": bias},
    }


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


def _install(layers: Data, num_classes: int, seed: int, tree: Tree, journal: Journal) -> dict[str, nn.Module]:
    made: dict[str, nn.Module] = {}
    by_old: dict[int, nn.Module] = {}
    for path, blueprint in layers.items():
        head = tree.layer(path)
        if id(head.module) not in by_old:
            with seeded(seed, path):
                by_old[id(head.module)] = blueprints.build(blueprint)
        made[path] = by_old[id(head.module)]
        is_planned = any(map(deferred_of, tree.parameters.values()))
        drawn = [(tensor, Given(tensor)) for tensor in made[path].parameters() if is_planned and not tensor.is_meta]
        put_in_place(head, made[path], tree, journal)
        for tensor, values in drawn:
            journal.defer(tensor, values)
    heads = [tree.layer(path) for path in layers]
    for width in dict.fromkeys(map(_width, heads)):
        _update_counts([head for head in heads if _width(head) == width], width, num_classes, journal)
    for head in heads:
        if any(not is_within(s.path, head.path) for slot in head.tensors for s in tree.aliases[id(slot.tensor)]):
            configs.untie_embeddings(head, journal)
    return made


def _width(head: Layer) -> int:
    return 0 if isinstance(head.module, nn.Identity) else output_width(head.module)


def _update_counts(heads: list[Layer], old: int, new: int, journal: Journal) -> None:
    """The class counts in attributes and configs, which the model's own loss and `save_pretrained` rely on."""
    for owner in (above.module for head in heads for above in head.ancestors()):
        for name in _COUNTS:
            if type(vars(owner).get(name)) is int and vars(owner)[name] == old != new:
                journal.set_attribute(owner, name, new)
    configs.follow_size(heads, old, new, journal, _COUNTS, refuse=False)


def _short(layer: nn.Module) -> str:
    return f"{type(layer).__name__}({layer.weight.shape[1]} → {output_width(layer)})"  # type: ignore[index]
