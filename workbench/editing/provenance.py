"""Where a step's weights came from, so that a replay repeats them or refuses.

A seed repeats what an edit draws, but not what it is handed. So a step keeps one record for each module or checkpoint
in its request. `at` is the record's place there, as a list of keys. The other keys are in docs/history.md.
"""

import base64
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.base.files import PathLike
from workbench.checkpoints.fingerprints import files_of, fingerprint
from workbench.checkpoints.reader import Source
from workbench.model.running.context import ModelContext
from workbench.model.structure.tree import Tree
from workbench.surgery.edit import EDITS, Callables, Data, Edit
from workbench.surgery.new_layers import blueprints
from workbench.surgery.new_layers.placement import seeded
from workbench.surgery.parts import copied
from workbench.surgery.plain_data import callable_name
from workbench.surgery.python_code import call, identifier, literal
from workbench.tensors.chunks import has_values

RECIPE_BUDGET = 24 << 20  # characters of base64 in one recipe, which is 18 MiB of weights
_SCRIPT_BUDGET = 32 << 10  # for one module in generated code
_MAY_HOLD_MODULES = ("replacement", "layer", "adapters", "parts", "options")  # elsewhere a module is a target
_FRESH = "To go on without that check, delete the step's 'weights' from the recipe."

Records = Sequence[Data]


def record(edit: Edit, context: ModelContext, earlier: Callable[[], list[Records]]) -> tuple[Records, dict[str, Any]]:
    """Call it before the edit is applied. Also returns the given modules, by their names in generated code."""
    if checkpoints := edit.checkpoints(context):
        return tuple(_of_checkpoint(*each, getattr(edit, "cache_dir", None)) for each in checkpoints), {}
    given = [each for name in _MAY_HOLD_MODULES for each in _modules([name], getattr(edit, name, None))]
    if not given:
        return (), {}
    room = RECIPE_BUDGET - sum(len(each.get("values", "")) for records in earlier() for each in records)
    tree, records, modules = context.tree(), [], {}
    for at, module in given:
        if described := _describe(module, tree, room):
            records.append({"at": at, **described})
            modules[_variable(described)] = module
            room -= len(described.get("values", ""))
    return tuple(records), modules


def _of_checkpoint(at: list[Any], name: Any, source: Source, cache_dir: PathLike | None) -> Data:
    file = {"file": str(files[0])} if (files := files_of(source, cache_dir)) else {}
    return {"at": at, "source": name, "fingerprint": fingerprint(source, cache_dir=cache_dir), **file}


def _modules(at: list[str], value: Any) -> Iterator[tuple[list[str], nn.Module]]:
    if isinstance(value, nn.Module):
        yield at, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _modules([*at, str(key)], item)


def _describe(module: nn.Module, tree: Tree, room: int) -> Data | None:
    """None if building the module again gives the same weights."""
    state = module.state_dict(keep_vars=True)
    if not any(
        isinstance(each, Tensor) and not (nn.parameter.is_lazy(each) or each.is_meta) for each in state.values()
    ):
        return None
    found: Data = {"class": callable_name(module), "layer": blueprints.describe(module)}
    if id(module) in tree.places:
        return found | {"path": tree.places[id(module)][0]}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    shared = {key: tree.first_name(each) for key, each in parameters.items() if id(each) in tree.aliases}
    frozen = [key for key, each in parameters.items() if not each.requires_grad and key not in shared]
    own = {key: value for key, value in state.items() if key not in shared}
    found |= {"fingerprint": fingerprint(own), "shared": shared, "frozen": frozen}
    is_plain = all(isinstance(each, Tensor) and has_values(each) and not each.is_complex() for each in own.values())
    if not is_plain or sum(each.nbytes for each in own.values()) * 4 // 3 > room:
        return found
    if found["layer"] and not shared and not frozen and fingerprint(_built(found["layer"])) == found["fingerprint"]:
        return None  # such as a new norm layer
    raw = safetensors.torch.save({key: each.detach().cpu().contiguous().clone() for key, each in own.items()})
    return found | {"values": base64.b64encode(raw).decode()}


def _built(blueprint: Data) -> nn.Module:
    with seeded(0, "provenance"):
        return blueprints.build(blueprint)


def _variable(record: Data) -> str:
    return identifier(f"{record['class']}_{record.get('path', record.get('fingerprint', '')[:4])}".lower())


def is_complete(record: object) -> bool:
    """Whether what a recipe holds has the fields of a checkpoint's record, or of a module's."""
    if not isinstance(record, dict):
        return False
    if "source" in record:
        fields: dict[str, type] = {"fingerprint": str}
    else:
        own = {"path": str} if "path" in record else {"fingerprint": str, "shared": dict, "frozen": list}
        fields = {"class": str, "layer": object, **own}
    return all(name in record and isinstance(record[name], kind) for name, kind in {"at": list, **fields}.items())


def source_files(records: Records) -> list[Path]:
    return [Path(str(each["file"])) for each in records if "file" in each]


def _in_force(request: Data, records: Records) -> list[Data]:
    """Those that are not about a layer or a source which the user has since changed in the recipe."""
    kept = []
    for each in records:
        value: Any = request
        for key in each["at"]:
            value = dict(enumerate(value)) if isinstance(value, list) else value
            value = value.get(key) if isinstance(value, Mapping) else None
        name = str(value.get("callable")).partition("#")[0] if isinstance(value, Mapping) else ""
        if value is not None and (value == each.get("source", each.get("layer")) or name == each.get("class")):
            kept.append(each)
    return kept


def _with(tree: Any, at: Sequence[str], value: Any) -> Any:
    """A copy of nested mappings, with `value` at a place."""
    return {**tree, at[0]: _with(tree[at[0]], at[1:], value)} if at else value


# Replay


def replayed(
    kind: str, request: Data, result: Data, records: Records, callables: Callables, model: ModelContext
) -> Edit:
    """The step's edit, holding modules with the recorded weights."""
    makers = []
    for each in _in_force(request, records):
        if "class" in each:
            makers.append((each["at"], _maker(each, callables, model.tree())))
            request = _with(request, each["at"], None)
    edit = EDITS[kind].from_step(request, result, callables)
    for (field, *keys), maker in makers:
        edit = dataclasses.replace(edit, **{field: _with(getattr(edit, field), keys, maker)})
    return edit


def checked(request: Data, recorded: Records, found: Records) -> Records:
    """The records of a replayed step. It refuses a source that holds other weights than it did."""
    places = {tuple(each["at"]): each for each in found}
    for each in _in_force(request, recorded):
        now = places.setdefault(tuple(each["at"]), each)
        if "source" in each and now["fingerprint"] != each["fingerprint"]:
            name = each["source"] if isinstance(each["source"], str) else each["source"]["callable"]
            raise WorkbenchError(
                f"'{name}' has changed since the recipe was made, so this would load other weights. {_FRESH}"
            )
    return tuple(places.values())


def unrecorded(request: Data, result: Data, records: Records) -> list[str]:
    """A note for a step from before there were records, whose layer was given with weights of its own."""
    has_layer = any(blueprints.is_blueprint(request.get(name)) for name in _MAY_HOLD_MODULES)
    if records or not has_layer or result.get("exact", True) or not result.get("has_weights", True):
        return []
    return ["The recipe does not hold the weights that this layer was given with, so it has new ones."]


def _maker(record: Data, callables: Callables, tree: Tree) -> Any:
    if "path" in record:
        return tree.layer(record["path"]).module
    values = given_values(record, callables)

    def filled(module: nn.Module) -> nn.Module:
        for key, name in record["shared"].items():
            if name not in tree.tensors:
                raise WorkbenchError(f"Its {record['class']} shares {name!r} with the model, and this model lacks it.")
            owner, _, last = key.rpartition(".")
            setattr(module.get_submodule(owner), last, tree.tensors[name].tensor)
        own = {key: each for key, each in module.state_dict(keep_vars=True).items() if key not in record["shared"]}
        if "values" in record:
            if {key: each.shape for key, each in own.items()} != {key: each.shape for key, each in values.items()}:
                raise WorkbenchError(f"The {record['class']} does not fit the weights that the recipe holds. {_FRESH}")
            for key, each in own.items():
                each.data = values[key].clone()
        for key, each in module.named_parameters():
            if key not in record["shared"]:
                each.requires_grad_(key not in record["frozen"])
        return module

    maker = _given(record, callables)
    if record["layer"] and "values" in record:
        return filled(_built(record["layer"]))
    if isinstance(maker, nn.Module):
        return filled(copied(maker, {}))
    if maker is None:
        name = record["class"]
        raise WorkbenchError(f"It uses {name!r}, which a recipe only names. Pass callables={{{name!r}: ...}}.")
    if not _needs_arguments(maker):
        with seeded(0, ""):
            return filled(maker())

    def factory(old: nn.Module) -> nn.Module:
        return filled(copied(maker(old), {}))

    factory.__name__ = record["class"]
    return factory


def _needs_arguments(maker: Any) -> bool:
    try:
        inspect.signature(maker).bind()
    except TypeError:
        return True
    return False


def _given(record: Data, callables: Callables) -> Any:
    return callables.get(_variable(record), callables.get(record["class"]))


def given_values(record: Data, callables: Callables) -> dict[str, Tensor]:
    """The recorded weights of a module: from the recipe, or else from that very module in `callables`."""
    if "values" in record:
        try:
            values = safetensors.torch.load(base64.b64decode(record["values"], validate=True))
        except (ValueError, safetensors.SafetensorError) as error:
            raise WorkbenchError(f"The weights that it holds are damaged ({describe_error(error)}).") from error
        if fingerprint(values) != record["fingerprint"]:
            raise WorkbenchError("The weights that it holds are damaged. Save or copy the recipe again.")
        return values
    module = _given(record, callables)
    state = module.state_dict() if isinstance(module, nn.Module) else {}
    values = {key: each for key, each in state.items() if key not in record["shared"]}
    if fingerprint(values) != record["fingerprint"]:
        raise WorkbenchError(
            f"Its weights came from a {record['class']} that the recipe cannot hold. Pass that module, with the "
            f"weights that it had then, as callables={{{_variable(record)!r}: ...}}. {_FRESH}"
        )
    return values


# Generated code


def call_code(kind: str, request: Data, result: Data, records: Records) -> str:
    """The step's call, with a variable for each given module."""
    given = [each for each in _in_force(request, records) if "class" in each]
    if not given:
        return EDITS[kind].code(request, result)
    for each in given:
        request = _with(request, each["at"], {"callable": _variable(each)})
    line = EDITS[kind].code(request, result | {"exact": False, "own": []})
    return f"{line}  # with the weights of {', '.join(dict.fromkeys(map(_variable, given)))}"


def setup_code(request: Data, records: Records) -> Iterator[str]:
    """The lines that come before the call in a script. They build small modules, and check a checkpoint."""
    for each in _in_force(request, records):
        if "source" in each:
            cache = {"cache_dir": request["cache_dir"]} if request.get("cache_dir") else {}
            now = call("workbench.fingerprint", [each["source"]], cache)
            yield f'assert {now} == {literal(each["fingerprint"])}, "These are not the weights that were loaded."'
            continue
        name = _variable(each)
        if "path" in each:
            yield f"{name} = {call('wb.model.get_submodule', [each['path']])}"
        elif each["layer"] and 0 < len(each.get("values", "")) <= _SCRIPT_BUDGET:
            yield f"{name} = {blueprints.blueprint_code(each['layer'])}  # as it was given, with its weights"
            values = f"safetensors.torch.load(base64.b64decode({literal(each['values'])}))"
            yield f"{name}.load_state_dict({values}, strict={not each['shared']}, assign=True)"
            for key, shared in each["shared"].items():
                owner, _, last = key.rpartition(".")
                tensor = call("wb.model.get_parameter", [shared])
                yield f"{name}.get_submodule({literal(owner)}).register_parameter({literal(last)}, {tensor})"
            for key in each["frozen"]:
                yield f"{name}.get_parameter({literal(key)}).requires_grad_(False)"
        else:
            what = blueprints.blueprint_code(each["layer"]) if each["layer"] else "module"
            yield f"# {name} is the {what} that was given here, with its weights"
