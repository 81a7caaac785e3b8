"""The edit that inserts a layer before or after another."""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from workbench.analysis.measure.kept_activations import overwritten_outputs
from workbench.base import arguments
from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import counted
from workbench.model.journal import Journal
from workbench.model.journal.moves import record_move
from workbench.model.running.context import ModelContext
from workbench.model.state import held_norms
from workbench.model.structure.kinds import runs_in_order
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, join
from workbench.surgery import parts, python_code
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.adapters import called, make_adapter
from workbench.surgery.new_layers.donors import copies_of_borrowed
from workbench.surgery.new_layers.placement import leave_fused_path, match_placement, seeded
from workbench.surgery.report import Report


class Extended(nn.Module):
    """A `layer` with another before or after it, for where an `nn.Sequential` would not do.

    Further arguments, further outputs and attributes are those of `layer`. Pickled models name this class.
    """

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(layers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, second = (self._modules[key] for key in self._modules)
        assert first is not None
        assert second is not None
        if next(iter(self._modules)) == "layer":
            output = first(*args, **kwargs)
            return (second(output[0]), *output[1:]) if type(output) is tuple else second(output)
        if args:
            return second(first(args[0]), *args[1:], **kwargs)
        main = next(name for name in inspect.signature(second.forward).parameters if name in kwargs)
        return second(**{**kwargs, main: first(kwargs[main])})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "layer" not in vars(self).get("_modules", ()):
                raise
            return getattr(self._modules["layer"], name)


@dataclasses.dataclass(frozen=True, eq=False)
class Insert(Edit):
    """Its result has a blueprint or None for each place, and whether those and the seed repeat it `exact`ly."""

    kind = "insert"
    changes_structure = True
    layer: Any
    before: Target | None = None
    after: Target | None = None
    name: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        if (self.before is None) == (self.after is None):
            raise WorkbenchError("Say where the layer goes, with either before= or after=.")
        if self.options and isinstance(self.layer, nn.Module | Mapping):
            raise WorkbenchError(f"The option {quoted(self.options)} is for a class, a factory or an adapter's name.")
        if self.name is not None:
            parts.checked_name(self.name)
        before, after = (None if side is None else context.spec(side) for side in (self.before, self.after))
        return dataclasses.replace(self, before=before, after=after, seed=arguments.seed_or_new(self.seed))

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        is_after = self.before is None
        selection = context.select(self.after if is_after else self.before)
        tree, trace = selection._tree, context.trace_if_it_runs(selection._tree)
        places = parts.outermost_layers(selection, "insert")
        for place in places:
            is_called = parts.is_callable_layer(place.module) if trace is None else place.path in trace.run_order
            if not is_called or (place.parent is None and not runs_in_order(place.module)):
                raise WorkbenchError(
                    f"Nothing can be inserted beside {quoted([place.path])}: the model does not call it, or it "
                    "is the model itself. Name a layer that runs."
                )
        made = {place.path: self._make(place, tree, first=place is places[0]) for place in places}
        borrowed = {} if isinstance(self.layer, str | Mapping) else copies_of_borrowed(made, tree)
        made |= borrowed
        layers = {path: blueprints.describe(new) for path, new in made.items()}
        result: Data = {"layers": layers, "exact": self._repeats(layers, made), "extended": False}
        with journal.trial():  # a plain Sequential is better where it does, since it needs nothing of this package
            insert_all(made, is_after, self.name, False, context, journal)
            result["extended"] = trace is not None and context.trace_if_it_runs(context.tree()) is None
        paths, moved = insert_all(made, is_after, self.name, result["extended"], context, journal)
        kind = type(next(iter(made.values()))).__name__
        report = Report(f"Inserted {counted(len(paths), 'layer')} ({kind}): {quoted(paths)}.", paths, result=result)
        if borrowed:
            report.notes.append("The layer belongs to another model, so a copy went in. That model is untouched.")
        if moved:
            old, new = next(iter(moved.items()))
            report.notes.append(f"{old!r} is now {new!r}{', and so on' * (len(moved) > 1)}: the two share its place.")
        if context.example is not None and (spoilt := overwritten_outputs(context.tree(), context.example, paths)):
            report.notes.append(
                f"Training will fail: the model overwrites the output of {quoted(spoilt)} in place, and the backward "
                "pass needs it. Use an activation that needs only its input, such as GELU."
            )
        return report

    def _make(self, beside: Layer, tree: Tree, *, first: bool) -> nn.Module:
        with seeded(self.seed or 0, beside.path):
            if isinstance(self.layer, nn.Module):
                as_it_is = first and id(self.layer) not in tree.places
                return self.layer if as_it_is else parts.copied(self.layer, {})
            if isinstance(self.layer, str):
                return make_adapter(self.layer, self.options)
            if isinstance(self.layer, Mapping):
                return blueprints.build(dict(self.layer))
            if not callable(self.layer):
                raise WorkbenchError(f"{self.layer!r} is no layer. Give a module, a factory, or an adapter's name.")
            given = () if isinstance(self.layer, type) else (beside.module,)
            return called(self.layer, f"For '{beside.path}', the factory", *given, **self.options)

    def _repeats(self, layers: Data, made: dict[str, nn.Module]) -> bool:
        for path, blueprint in layers.items():
            if blueprint is None or blueprint != next(iter(layers.values())):
                return False
            with seeded(self.seed or 0, path):
                pairs = zip(
                    *(m.state_dict(keep_vars=True).values() for m in (blueprints.build(blueprint), made[path])),
                    strict=True,
                )
            if not all(b.is_cpu and not nn.parameter.is_lazy(b) and torch.equal(a.to(b), b) for a, b in pairs):
                return False
        return True

    @classmethod
    def relied_on_inputs(cls, result: Data) -> bool:
        return bool(result.get("extended"))

    def request(self) -> Data:
        described = isinstance(self.layer, nn.Module) and blueprints.describe(self.layer)
        return {**super().request(), **({"layer": described} if described else {})}

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        named = request.get("layer")
        if isinstance(named, dict) and named.get("callable") not in (None, *callables) and result.get("exact"):
            request = _by_blueprint(request, result)
        edit = super().from_step(request, result, callables)
        is_module = isinstance(edit.layer, nn.Module)  # which two models must not end up sharing
        return dataclasses.replace(edit, layer=parts.copied(edit.layer, {})) if is_module else edit

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        tree, made = context.tree(), {}
        for path, blueprint in result["layers"].items():
            edit = cls(blueprint) if blueprint else cls.from_step(request, result, callables)
            made[path] = edit._make(tree.layer(path), tree, first=True)
        insert_all(made, request.get("before") is None, request.get("name"), result["extended"], context, journal)

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        if result.get("exact") and not isinstance(request["layer"], str):
            request = _by_blueprint(request, result)
        side = "after" if request.get("before") is None else "before"
        options = {side: python_code.target_code(request[side]), **(request.get("options") or {})}
        options |= {"name": request["name"]} if request.get("name") else {}
        layer, comment = request["layer"], ""
        if blueprints.is_blueprint(layer):
            with torch.device("meta"):
                has_weights = any(True for _ in blueprints.build(layer).parameters())
            layer = blueprints.blueprint_code(layer)
            if not has_weights:
                return python_code.call("wb.insert", [layer], options)
            layer = python_code.Code(f"lambda beside: {layer}")
            comment = "" if result.get("exact") else "  # the layer's own weights are not recorded"
        return python_code.call("wb.insert", [layer], options | {"seed": request.get("seed")}) + comment


def _by_blueprint(request: Data, result: Data) -> Data:
    return {**request, "layer": next(iter(result["layers"].values())), "options": {}}


def insert_all(
    made: Mapping[str, nn.Module],
    is_after: bool,
    name: str | None,
    extended: bool,
    context: ModelContext,
    journal: Journal,
) -> tuple[list[str], dict[str, str]]:
    """Put each new layer beside the one at its path. Returns the new layers' paths, and the paths that moved."""
    tree, paths, moved = context.tree(), [], {}
    for path, new in made.items():
        place = tree.layer(path)
        match_placement(new, place, tree)
        leave_fused_path(place, journal)
        wanted = name or type(new).__name__.lower()
        in_a_row = place.parent is not None and runs_in_order(place.parent.module)
        host = place.parent if in_a_row else place if runs_in_order(place.module) else None
        if host is not None:  # under a name of its own, so that the numbered layers keep their keys
            children = list(host.module._modules.items())
            position = (
                [key for key, _ in children].index(place.name) + is_after if in_a_row else len(children) * is_after
            )
            key = parts.free_name(wanted, [*host.module._modules, *vars(host.module)])
            journal.set_children(host.module, dict([*children[:position], (key, new), *children[position:]]))
            paths.append(join(host.path, key))
            continue
        key = parts.free_name(wanted, ["layer"])
        pair = OrderedDict([("layer", place.module), (key, new)][:: 1 if is_after else -1])
        takes_more = [each.kind.name for each in inspect.signature(place.module.forward).parameters.values()]
        both = Extended(pair) if extended or takes_more != ["POSITIONAL_OR_KEYWORD"] else nn.Sequential(pair)
        both.training = held_norms.asked_mode(place.module)
        for other in (tree.layers[each] for each in tree.places[id(place.module)]):
            if other.holder is not None:
                journal.set_child(other.holder, other.key, both)
                moved[other.path] = join(other.path, "layer")
        paths.append(join(path, key))
    context.note_moves(moved, journal)
    record_move(tree, moved, journal)
    return paths, moved


def insert(
    model: nn.Module,
    layer: Any,
    *,
    before: Target | None = None,
    after: Target | None = None,
    name: str | None = None,
    inputs: Any = None,
    seed: int | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Report:
    """Insert a layer, and with `inputs` check that the model still runs. See `Workbench.insert`."""
    return perform_once(Insert(layer, before, after, name, options, seed), model, inputs, dry_run=dry_run)
