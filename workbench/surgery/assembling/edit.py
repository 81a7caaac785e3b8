"""Building a new, sequential model from parts of another."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from workbench.base import arguments
from workbench.base.errors import WorkbenchError, describe_error, did_you_mean
from workbench.model.journal import Journal
from workbench.model.journal.sharing import note_shared
from workbench.model.running.context import ModelContext
from workbench.model.running.example import Example, output_tensors
from workbench.model.running.instance import wrap_forward
from workbench.model.running.observing import observing, unfused_attention
from workbench.model.state import held_norms
from workbench.model.structure.targets import Target
from workbench.model.structure.tree import Tree
from workbench.surgery import python_code
from workbench.surgery.assembling.assembly_plan import Part, named_entries, plain_path, plan, read_config
from workbench.surgery.edit import Callables, Data, Edit
from workbench.surgery.freezing import Freeze
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.adapters import called, make_adapter
from workbench.surgery.new_layers.placement import match_placement, seeded
from workbench.surgery.parts import copied
from workbench.surgery.plain_data import as_data, from_data
from workbench.surgery.report import Report


class Assembly(NamedTuple):
    model: nn.Module
    inputs: Any
    result: Data
    copies: Mapping[int, Any]  # by the id of what each was copied from


@dataclasses.dataclass(frozen=True, eq=False)
class Assemble(Edit):
    """The one step that makes another model. It heads the recipe of the new workbench, and is no step of undo."""

    kind = "assemble"
    parts: Any
    adapters: Mapping[str, Any] | None = None
    frozen: Target | None = None
    share: bool = False
    seed: int | None = None

    def resolve(self, context: ModelContext) -> Self:
        arguments.flag("share", self.share)
        seed = arguments.seed_or_new(self.seed)
        if not isinstance(self.parts, Mapping):
            entries, adapters = named_entries(self.parts, self.adapters)
            frozen = None if self.frozen is None else context.spec(self.frozen)
            return dataclasses.replace(self, parts=entries, adapters=adapters or None, frozen=frozen, seed=seed)
        if self.adapters is not None or self.frozen is not None:
            raise WorkbenchError("With a config, put adapters under 'adaptations', and frozen under 'frozen_modules'.")
        entries, adapters, names = read_config(self.parts)
        config = {"sequential": entries, "adaptations": adapters, "frozen_modules": names}
        return dataclasses.replace(self, parts=config, seed=seed)

    def apply(self, context: ModelContext, journal: Journal) -> Report:
        raise WorkbenchError("It builds a new model, which cannot be done in place. Call wb.assemble, then apply.")

    def build(self, context: ModelContext, inputs: Any = None) -> Assembly:
        """Called on what `resolve` returned. The parts are tried on `inputs`, or on what the first of them gets now."""
        tree, is_config = context.tree(), isinstance(self.parts, Mapping)
        entries, adapters, names = read_config(self.parts) if is_config else (self.parts, self.adapters or {}, [])
        parts, memo = plan(entries, tree, as_torchdistill=is_config), dict[int, Any]()
        made = self._make_adapters(parts, adapters, tree)
        modules = [made.get(p.entry) if p.path is None else tree.layers[p.path].module for p in parts]
        model = (
            _chained(parts, modules, tree, memo, self.share)
            if parts
            else copied(tree.root.module, memo, share=self.share)
        )
        result: Data = {"parts": [[part.name, part.entry if part.path is None else part.path] for part in parts]}
        result["layers"] = {entry: blueprints.describe(module) for entry, module in made.items()}
        result["own"] = [e for e, new in made.items() if new is adapters.get(e[1:]) and list(new.parameters())]
        if isinstance(inputs, Tensor):
            result["inputs"] = {"shape": list(inputs.shape), "dtype": str(inputs.dtype).removeprefix("torch.")}
        if parts:
            inputs = _checked_inputs(model, parts, _input_candidates(context, parts) if inputs is None else [inputs])
        new = ModelContext(model)
        frozen = _frozen_by_config(names, tree, new.tree(), memo) if is_config else self.frozen
        if frozen:  # last of all, since shared parameters carry this back to the original
            Freeze(new.select(frozen), statistics=not is_config).apply(new, Journal(model))
        if self.share:
            note_shared(tree.root.module, model)
        return Assembly(model, inputs, result, memo)

    def _make_adapters(self, parts: list[Part], adapters: Mapping[str, Any], tree: Tree) -> dict[str, nn.Module]:
        made: dict[str, nn.Module] = {}
        with seeded(self.seed or 0, ""):
            torch.default_generator.manual_seed(self.seed or 0)  # one stream, as torchdistill draws after manual_seed
            for entry in dict.fromkeys(part.entry for part in parts if part.path is None):
                try:
                    made[entry] = _adapter(adapters.get(entry[1:], entry[1:]))
                except WorkbenchError as error:
                    hint = "" if entry[1:] in adapters else did_you_mean(entry, [f"+{name}" for name in adapters])
                    raise WorkbenchError(f"Entry {entry!r}:{hint} {error}") from error
        return made

    def request(self) -> Data:
        def plain(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: plain(item) for key, item in value.items()}
            return (isinstance(value, nn.Module) and blueprints.describe(value)) or value

        named: dict[str, Any] = {}
        return {field.name: as_data(plain(getattr(self, field.name)), named) for field in dataclasses.fields(self)}

    @classmethod
    def replay(cls, request: Data, result: Data, context: ModelContext, journal: Journal, callables: Callables) -> None:
        if not result["parts"]:
            return
        tree, config = context.tree(), request["parts"]
        adapters = config["adaptations"] if isinstance(config, Mapping) else request.get("adapters") or {}
        with seeded(0, ""):
            made = {
                entry: _adapter(layer or from_data(adapters.get(entry[1:], entry[1:]), callables))
                for entry, layer in result["layers"].items()
            }
        parts = [Part(source, name, None if source in made else source) for name, source in result["parts"]]
        modules = [made[part.entry] if part.path is None else tree.layer(part.path).module for part in parts]
        model = _chained(parts, modules, tree, {}, share=True)
        journal.set_attribute(context, "model", model)
        journal.set_attribute(journal, "model", model)

    @classmethod
    def code(cls, request: Data, result: Data) -> str:
        def source(value: Any) -> Any:
            if blueprints.is_blueprint(value):
                return blueprints.blueprint_code(value)
            return {key: source(item) for key, item in value.items()} if isinstance(value, dict) else value

        options = {name: source(request[name]) for name in ("adapters", "share") if request.get(name)}
        if request.get("frozen"):
            options["frozen"] = python_code.target_code(request["frozen"])
        if result.get("layers"):
            options["seed"] = request.get("seed")
        if (inputs := result.get("inputs")) and isinstance(dtype := getattr(torch, inputs["dtype"], None), torch.dtype):
            maker = "torch.randn" if dtype.is_floating_point else "torch.ones"
            options["inputs"] = python_code.call(maker, [tuple(inputs["shape"])], {"dtype": dtype})
        line = python_code.call("wb = wb.assemble", [source(request["parts"])], options)
        return f"{line}  # the weights of the given modules are not recorded" if result.get("own") else line


def _adapter(spec: Any) -> nn.Module:
    if isinstance(spec, nn.Module):
        return spec
    if isinstance(spec, str):
        return make_adapter(spec, {})
    if blueprints.is_blueprint(spec):
        return blueprints.build(spec)
    if isinstance(spec, Mapping) and "key" in spec:
        return make_adapter(spec["key"], spec.get("kwargs") or {})
    if callable(spec):
        return called(spec, "Its factory")
    raise WorkbenchError(f"{spec!r} is no adapter. Give a module, or {{'key': name, 'kwargs': {{...}}}}.")


def _chained(parts: list[Part], modules: list[Any], tree: Tree, memo: dict[int, Any], share: bool) -> nn.Module:
    model, mode = nn.Sequential(), held_norms.asked_mode(tree.root.module)
    model.training = mode
    beside = next((tree.layers[part.path] for part in parts if part.path is not None), tree.root)
    for part, module in zip(parts, modules, strict=True):
        if part.path is not None:
            beside = tree.layers[part.path]
        parent: Any = model
        *route, last = part.name.split(".")
        for step in route:
            parent = parent._modules.setdefault(step, nn.Sequential().train(mode))
        is_original = id(module) in tree.places
        parent._modules[last] = copied(module, memo, share=share and is_original)
        if not is_original:
            match_placement(parent._modules[last], beside, tree)
    return model


def _input_candidates(context: ModelContext, parts: list[Part]) -> list[Any]:
    """What the first part of the original gets on the example inputs. An adapter before it may want the model's own."""
    if context.example is None:
        return []
    tree = context.tree()
    paths = [""] * (parts[0].path is None) + [part.path for part in parts if part.path is not None][:1]
    found: dict[int, Any] = {}

    def note(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if given := [*args, *kwargs.values()]:
            found.setdefault(id(module), given[0].clone() if isinstance(given[0], Tensor) else given[0])
        return forward(*args, **kwargs)

    with observing(context.model), unfused_attention():
        for path in paths:
            wrap_forward(tree.layers[path].module, note)
        try:
            context.example.call(tree.root.module)
        except Exception as error:
            if paths and id(tree.layers[paths[-1]].module) not in found:  # a later failure does not concern the parts
                raise WorkbenchError(
                    f"The model fails on the example inputs before it reaches {paths[-1]!r} ({describe_error(error)}), "
                    "so the parts cannot be checked. Pass inputs= for the new model."
                ) from error
    seen = [found[id(module)] for path in paths if id(module := tree.layers[path].module) in found]
    return [each if isinstance(each, Tensor) else (each,) for each in seen]


def _checked_inputs(model: nn.Module, parts: list[Part], candidates: list[Any]) -> Any:
    """The first candidate on which the parts chain. If none does, the error is that of the one that got furthest."""
    layers, failures = Tree(model).layers, []
    for candidate in candidates:
        with observing(model):
            value = candidate
            for index, part in enumerate(parts):
                given, module = value, layers[part.name].module
                try:
                    value = module(given) if index else Example(given).call(module)
                except Exception as error:
                    failures.append((index, given, error))
                    break
            else:
                return candidate
    if not failures:
        return None
    index, given, cause = max(failures, key=lambda failure: failure[0])
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in output_tensors(given)[:3])
    what = f"shape {shapes}" if isinstance(given, Tensor) else f"a {type(given).__name__} of shapes {shapes}"
    source = f"the output of {parts[index - 1].entry!r}" if index else "the example inputs"
    remedy = "Put an adapter between them, such as '+Flatten' or a 1×1 conv" if index else "Pass inputs= that fit it"
    raise WorkbenchError(
        f"The parts do not chain: {parts[index].entry!r} rejects {source}, {what} ({describe_error(cause)}). {remedy}."
    ) from cause


def _frozen_by_config(names: list[str], old: Tree, new: Tree, copies: Mapping[int, Any]) -> list[str]:
    """Names are the original's, or those of adapters. One that the new model leaves out freezes nothing."""
    frozen: list[str] = []
    for name in names:
        path = plain_path(name, old)
        if name.startswith("instance(") and name.endswith(")"):
            cls = getattr(nn, name[9:-1], None)
            if not isinstance(cls, type):
                hint = did_you_mean(name[9:-1], blueprints.layer_classes())
                raise WorkbenchError(f"frozen_modules has {name!r}, but torch.nn has no such class.{hint}")
            frozen += [path for path, layer in new.layers.items() if isinstance(layer.module, cls)]
        elif path in old.layers or path in old.tensors:
            slots = old.layers[path].parameters() if path in old.layers else [old.tensors[path]]
            frozen += [new.first_name(copies[id(slot.tensor)]) for slot in slots if id(slot.tensor) in copies]
        elif (name := name.removeprefix("+")) not in new.layers and name not in new.tensors:
            hint = did_you_mean(name, [*old.layers, *new.layers])
            raise WorkbenchError(f"frozen_modules has {name!r}, but no layer has that name.{hint}")
        frozen += [name] if name in new.layers or name in new.tensors else []
    return frozen
