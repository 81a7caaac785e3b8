"""The replace edit."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.base.formatting import counted
from workbench.integrations import configs
from workbench.model.journal import Journal
from workbench.model.running.context import ModelContext
from workbench.model.state import held_norms
from workbench.model.structure import kinds
from workbench.model.structure.heads import find_heads
from workbench.model.structure.selection import Selection
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Layer, Tree, is_within, unwrap
from workbench.surgery.edit import Callables, Data, Edit, perform_once
from workbench.surgery.library_saving import save_copies
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.donors import copies_of_borrowed, twin_of
from workbench.surgery.new_layers.placement import put_in_place, seeded
from workbench.surgery.parts import copied
from workbench.surgery.plain_data import from_data
from workbench.surgery.python_code import Code, call, literal, target_code
from workbench.surgery.replacing import built_in, notes
from workbench.surgery.replacing.grafting import fitted_to, follow_replacements
from workbench.surgery.replacing.initializing import LibraryValues
from workbench.surgery.replacing.registry import find_replacement
from workbench.surgery.report import Report

Maker = nn.Module | str | Callable[..., nn.Module] | Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Replace(Edit):
    """Its result has `layers`, a blueprint or None for each path, and `exact`: whether the blueprints and the seed
    give the same weights too, so that a recipe or generated code can do without the user's factory.

    `twins` names, for each layer with no blueprint, one of the model that `restore` can copy in its place.
    """

    kind = "replace"
    is_lossy = True
    changes_structure = True
    target: Target
    replacement: Maker
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        if not isinstance(self.options, Mapping):
            raise WorkbenchError(f"options must be a mapping, but it is {self.options!r}.")
        options = self.options
        if isinstance(self.replacement, str):
            options = find_replacement(self.replacement).resolved_options(options)
        elif not callable(self.replacement) and not isinstance(self.replacement, Mapping):
            raise WorkbenchError(
                f"{self.replacement!r} is not a replacement. Give a module, a factory such as "
                "`lambda old: nn.GELU()`, or the name of a registered replacement."
            )
        elif options and isinstance(self.replacement, nn.Module | Mapping):
            raise WorkbenchError(f"The option {quoted(options)} is for a factory or a registered replacement.")
        seed = arguments.seed_or_new(self.seed)
        return dataclasses.replace(self, target=context.spec(self.target), options=options, seed=seed)

    def keeps_output(self, context: ModelContext) -> bool:
        return self.replacement == "frozen_batch_norm"

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        selection = context.select(self.target)
        tree, before = selection._tree, context.trace_if_it_runs(selection._tree)
        places = self._places(selection)
        made = self._make_all(places, tree)
        if not made:
            return Report("Nothing changed: the factory returned each layer as it was.", result={"layers": {}})
        borrowed = {} if isinstance(self.replacement, str) else copies_of_borrowed(made, tree)
        made |= borrowed
        layers = {path: blueprints.describe(new, tree.layers[path].module) for path, new in made.items()}
        exact = not isinstance(self.replacement, str) and self._rebuilds_exactly(layers, made, tree)
        report = Report(_summary(tree, made), list(made), notes.side_effects(tree, made))
        has_weights = any(new.state_dict() for new in made.values())
        report.result = {
            "layers": layers,
            "exact": exact,
            "has_weights": has_weights,
            "skipped": len(places) - len(made),
        }

        heads = [head.path for head in find_heads(tree, before.run_order if before else ())]
        stay_frozen = [path for path, new in made.items() if _inherits_freeze(tree, path, new, heads)]
        fitted: dict[int, nn.Module] = {}  # a module under several parents stays one module
        for path, given in made.items():
            if (key := id(tree.layers[path].module)) not in fitted:
                fitted[key] = fitted_to(tree.layers[path], given, journal)
            put_in_place(tree.layers[path], new := fitted[key], tree, journal)
            _carry_freeze(tree.layers[path].module, new, journal, parameters=path in stay_frozen)
        now = context.tree()
        if None in layers.values() and not isinstance(self.replacement, str):
            twins = {path: twin_of(now.layers[path].module, tree) for path in made if layers[path] is None}
            report.result |= {"twins": twins} if all(twins.values()) else {}
        if borrowed:
            report.notes.append(f"{quoted(borrowed)} holds a copy of another model's weights. That model is untouched.")
        if refitted := [path for path, given in made.items() if now.layers[path].module is not unwrap(given)]:
            if sharing := [path for path in refitted if path not in borrowed]:
                report.notes.append(
                    f"To take the layer index and config of its place, {quoted(sharing)} is a copy of the given "
                    "module. The two share their parameters."
                )
            tied = [
                path
                for path in refitted
                if any(len(now.aliases[id(s.tensor)]) > 1 for s in now.layers[path].parameters())
            ]
            save_copies([now.layers[path].module for path in tied], now, journal)
        if _has_tied_head(tree) and not _has_tied_head(now):
            for path in made:
                configs.untie_embeddings(tree.layers[path], journal)
        report.notes += follow_replacements(tree, now, made, journal, report.result)
        if stay_frozen:
            report.notes.append(f"Frozen, like the layers before them: {quoted(stay_frozen)}.")
        if before is None:
            report.notes += notes.unchecked_widths(tree, made)
        else:
            report.notes += notes.unreached_calls(tree, made, before)
            after = context.trace_if_it_runs(context.tree())
            if after and after.outputs != before.outputs:
                report.notes.append(f"The model's output shapes went from {before.outputs[:3]} to {after.outputs[:3]}.")
        return report

    def _places(self, selection: Selection) -> list[Layer]:
        tree = selection._tree
        registered = find_replacement(self.replacement) if isinstance(self.replacement, str) else None
        if registered is None or registered.applies_to is None:
            if not (paths := [name for name in selection.roots if name in tree.layers]):
                raise WorkbenchError(f"Only layers can be replaced, and {quoted(selection.roots)} is a tensor.")
            if _is_by_path(self.replacement) and set(paths) != set(self.replacement):  # type: ignore[arg-type]
                raise WorkbenchError(f"The target is {quoted(paths)}, but the replacements are for other paths.")
            return [tree.layers[path] for path in paths]
        paths = []
        for path, module in selection.modules.items():
            if registered.applies(module) and not (paths and is_within(path, paths[-1])):
                paths.append(path)
        if not paths:
            raise WorkbenchError(
                f"The replacement {registered.name!r} ({registered.description}) fits no layer in "
                f"{quoted(selection.roots)}."
            )
        return [tree.layers[path] for path in paths]

    def _make_all(self, places: list[Layer], tree: Tree) -> dict[str, nn.Module]:
        assert self.seed is not None
        by_old: dict[int, nn.Module] = {}  # a module under several parents stays one module
        from_library = LibraryValues()
        for layer in places:
            if id(layer.module) in by_old:
                continue
            maker = self.replacement[layer.path] if _is_by_path(self.replacement) else self.replacement  # type: ignore[index]
            if isinstance(maker, nn.Module) and any(maker is new for new in by_old.values()):
                maker = maker if id(maker) in tree.places else copied(maker, {})
            try:
                with seeded(self.seed, layer.path):
                    if isinstance(maker, str) and find_replacement(maker).factory is built_in.fresh_weights:
                        new = built_in.initialized_copy(layer.module, from_library.of(layer))
                    else:
                        new = _make(maker, layer.module, self.options)
            except Exception as error:
                cause = (
                    str(error) if isinstance(error, WorkbenchError) else f"the factory raised {describe_error(error)}"
                )
                raise WorkbenchError(f"Cannot replace '{layer.path}': {cause}") from error
            if not isinstance(new, nn.Module):
                raise WorkbenchError(f"The factory returned {type(new).__name__} for '{layer.path}', not a module.")
            by_old[id(layer.module)] = new
        return {each.path: by_old[id(each.module)] for each in places if by_old[id(each.module)] is not each.module}

    def _rebuilds_exactly(self, layers: Mapping[str, Any], made: dict[str, nn.Module], tree: Tree) -> bool:
        assert self.seed is not None
        for paths in tree.places.values():
            for path in [path for path in paths if path in made][:1]:
                if layers[path] is None:
                    return False
                with seeded(self.seed, path):
                    twin = blueprints.build(layers[path], tree.layers[path].module)
                pairs = zip(*(m.state_dict(keep_vars=True).values() for m in (made[path], twin)), strict=True)
                if not all(a is b or _same_tensor(a, b) for a, b in pairs):
                    return False
        return True

    def request(self) -> Data:
        request = super().request()
        return {**request, "replacement": _described(self.replacement, request["replacement"])}

    @classmethod
    def from_step(cls, request: Data, result: Data, callables: Callables) -> Self:
        try:
            from_data(request.get("replacement"), callables)
        except WorkbenchError:
            if not result.get("exact"):
                raise
            request = _without_factory(request, result)
        edit = super().from_step(request, result, callables)
        if isinstance(edit.replacement, str) and edit.replacement in callables:
            return dataclasses.replace(edit, replacement=callables[edit.replacement])
        return dataclasses.replace(edit, replacement=_with_own_modules(edit.replacement))

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        layers = result["layers"]
        if not layers:
            return
        if all(layers.values()):
            request = {**request, "replacement": layers, "options": {}}
        elif twins := result.get("twins"):
            tree = context.tree()
            makers = {path: layers[path] or tree.layer(twins[path]).module for path in layers}
            request = {**request, "replacement": makers, "options": {}}
        edit = cls.from_step({**request, "target": list(layers)}, result, callables)
        edit.resolve(context).apply(context, journal)

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        if result.get("exact"):
            request = _without_factory(request, result)
        replacement = request["replacement"]
        options = dict(request.get("options") or {})
        if result.get("has_weights", True) and replacement not in ("group_norm", "frozen_batch_norm"):
            options["seed"] = request.get("seed")
        line = call("wb.replace", [target_code(request["target"]), _maker_code(replacement)], options)
        makers = replacement.values() if _is_by_path(replacement) else [replacement]
        if any(map(blueprints.is_blueprint, makers)) and result.get("has_weights") and not result.get("exact"):
            return f"{line}  # the layer's own weights are not recorded"
        return line


def replace(
    model: nn.Module,
    target: Target,
    replacement: Maker,
    *,
    inputs: Any = None,
    seed: int | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Report:
    """Replace layers, and with `inputs` check that the model still runs. See `Workbench.replace`."""
    return perform_once(Replace(target, replacement, options, seed), model, inputs, dry_run=dry_run)


def _is_by_path(maker: object) -> bool:
    return isinstance(maker, Mapping) and not blueprints.is_blueprint(maker)


def _described(maker: Any, named: Any) -> Any:
    """The maker as data, with a blueprint in the place of each module's name where there is one."""
    if _is_by_path(maker):
        return {str(path): _described(each, named[str(path)]) for path, each in maker.items()}
    return (isinstance(maker, nn.Module) and blueprints.describe(maker)) or named


def _with_own_modules(maker: Any) -> Any:
    """With copies of its modules, or two models would end up sharing them."""
    if _is_by_path(maker):
        return {path: _with_own_modules(each) for path, each in maker.items()}
    return copied(maker, configs.shared_configs(maker)) if isinstance(maker, nn.Module) else maker


def _has_tied_head(tree: Tree) -> bool:
    embeddings = (slots for slots in tree.aliases.values() if any(kinds.is_embedding(slot.module) for slot in slots))
    return any(kinds.is_linear(slot.module) for slots in embeddings for slot in slots)


def _make(maker: Any, old: nn.Module, options: Mapping[str, Any]) -> Any:
    if isinstance(maker, nn.Module):
        return maker
    if isinstance(maker, str):
        return find_replacement(maker).factory(old, **options)
    if isinstance(maker, Mapping):
        return blueprints.build(dict(maker), old)
    if isinstance(maker, type):
        try:
            inspect.signature(maker).bind(**options)
        except TypeError:
            return maker(old, **options)  # a wrapper class, which takes the layer that it wraps
        return maker(**options)
    return maker(old, **options)


def _same_tensor(a: torch.Tensor, b: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(a) or a.is_meta:
        return False
    return a.requires_grad == b.requires_grad and torch.equal(a.cpu(), b.to(a.dtype))


def _without_factory(request: Data, result: Data) -> Data:
    """The request with the recorded blueprints in the place of the user's factory."""
    layers = result["layers"]
    first = next(iter(layers.values()))
    if all(blueprint == first for blueprint in layers.values()) and not result.get("skipped"):
        return {**request, "replacement": first, "options": {}}
    return {**request, "target": list(layers), "replacement": layers, "options": {}}


def _maker_code(maker: Any) -> Any:
    if blueprints.is_blueprint(maker):
        return Code(f"lambda old: {blueprints.blueprint_code(maker)}")
    if _is_by_path(maker) and set(maker) != {"callable"}:
        return Code(literal({path: _maker_code(each) for path, each in maker.items()}))
    return maker


def _inherits_freeze(tree: Tree, path: str, new: nn.Module, heads: list[str]) -> bool:
    """A frozen layer's replacement is frozen too, unless it is a new head or adds to the old layer, as adapters do."""
    old = tree.layers[path].module
    if any(is_within(head, path) for head in heads) or any(id(p) in tree.aliases for p in new.parameters()):
        return False
    flags = [parameter.requires_grad for parameter in old.parameters()]
    return bool(flags) and not any(flags) and any(parameter.requires_grad for parameter in new.parameters())


def _carry_freeze(old: nn.Module, new: nn.Module, journal: Journal, *, parameters: bool) -> None:
    for parameter in new.parameters() if parameters else ():
        journal.set_trainable(parameter, False)
    if parameters and any(map(held_norms.is_held, old.modules())):
        for norm in filter(kinds.has_running_statistics, new.modules()):
            journal.hold_statistics(norm, True)


def _summary(tree: Tree, made: dict[str, nn.Module]) -> str:
    pairs = Counter(f"{type(tree.layers[path].module).__name__} → {type(new).__name__}" for path, new in made.items())
    kinds_of_change = ", ".join(list(pairs)[:3]) + (", …" if len(pairs) > 3 else "")
    return f"Replaced {counted(len(made), 'layer')}: {kinds_of_change}."
