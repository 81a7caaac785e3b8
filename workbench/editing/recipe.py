"""A recipe: the edits made to a model, as data."""

import copy
import dataclasses
import html
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean, quoted
from workbench.base.files import OverwriteRule, PathLike, as_path, atomic_write, finish_commit
from workbench.checkpoints.datafile import DataFile
from workbench.checkpoints.formats.detect import refuse_foreign
from workbench.editing import provenance, recipe_text
from workbench.surgery.edit import EDITS, Data

FORMAT = "workbench-recipe"
VERSION = 1
_IN_SAVED_MODEL, _SAVED_MODEL_FILES = "recipe.yaml", ("surgery.safetensors", "surgery.json")


@dataclasses.dataclass(frozen=True)
class Step:
    """`request` is what was asked, with every default resolved. `result` is what came of it on that model.

    `weights` records the values that the step took from a module or a checkpoint.
    """

    edit: str
    request: Data
    result: Data = dataclasses.field(default_factory=dict)
    _callables: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    weights: Sequence[Data] = dataclasses.field(default=(), repr=False)

    @property
    def code(self) -> str:
        return provenance.call_code(self.edit, self.request, self.result, self.weights)

    def to_dict(self) -> Data:
        weights = {"weights": list(self.weights)} if self.weights else {}
        return {"edit": self.edit, "request": self.request, "result": self.result, **weights}


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """Steps in order, and the class of the model that they were made on."""

    steps: Sequence[Step] = ()
    model: str = ""
    _sources: Sequence[Path] = dataclasses.field(default=(), compare=False)  # the files that its model came from

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def to_dict(self) -> Data:
        """The recipe as plain data, in the layout of its file."""
        steps = [step.to_dict() for step in self.steps]
        return copy.deepcopy({"format": FORMAT, "version": VERSION, "model": self.model, "steps": steps})

    def to_yaml(self) -> str:
        """The text of a YAML file."""
        return recipe_text.FIRST_LINE + recipe_text.to_yaml(self.to_dict()) + recipe_text.LAST_LINE

    def to_json(self) -> str:
        """The text of a JSON file."""
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write JSON if the name ends in .json, and YAML otherwise.

        It replaces a recipe that was saved before. Any other file, a typed recipe included, needs `overwrite=True`.
        """
        text = self.to_json() if is_json(as_path(path)) else self.to_yaml()
        sources = [file for step in self.steps for file in provenance.source_files(step.weights)]
        with atomic_write(path, overwrite_rule(overwrite, [*sources, *self._sources])) as partial:
            partial.write_text(text, encoding="utf-8", newline="\n")

    @staticmethod
    def load(path: PathLike) -> "Recipe":
        """Read a YAML or JSON file, or the recipe in a folder that `Workbench.save` wrote."""
        file = as_path(path)
        try:
            inside = file / _IN_SAVED_MODEL if file.is_dir() else file
            finish_commit(inside.parent)
            return _from_data(_read(inside))
        except (OSError, WorkbenchError) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            raise WorkbenchError(f"Cannot read the recipe '{file}': {cause}") from error

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Recipe":
        """Read what `to_dict` gives."""
        try:
            return _from_data(data)
        except WorkbenchError as error:
            raise WorkbenchError(f"This is not a recipe: {error}") from error

    def __repr__(self) -> str:
        lines = [f"{number}. {_outline(step)}" for number, step in enumerate(self.steps, 1)]
        return "\n".join([f"Recipe for {self.model or 'any model'}" + (":" if lines else ", with no steps"), *lines])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def overwrite_rule(overwrite: bool = False, sources: Sequence[Path] = ()) -> OverwriteRule:
    return OverwriteRule("a stand-alone recipe", _is_ours, overwrite, sources)


def _is_ours(path: Path) -> bool:
    """A saved recipe has every key, and a typed step has no result. A saved model needs its recipe to restore."""
    if path.name == _IN_SAVED_MODEL and any(path.with_name(name).exists() for name in _SAVED_MODEL_FILES):
        return False
    try:
        data = _read(path)
    except recipe_text.CutShort:
        return True
    _from_data(data)
    return {"format", "model"} <= data.keys() and all("result" in step for step in data["steps"])


def _read(path: Path) -> Any:
    if path.is_file():  # a pipe can be read only once
        refuse_foreign(DataFile.at(path))
    with path.open("rb") as file:
        raw = file.read(recipe_text.MAX_BYTES + 1)
    if len(raw) > recipe_text.MAX_BYTES:
        raise WorkbenchError(f"it is over the limit of {recipe_text.MAX_BYTES >> 20} MB.")
    return recipe_text.parse(raw)


def _outline(step: Step) -> str:
    try:
        return step.code
    except (WorkbenchError, LookupError, TypeError, AttributeError):  # mistyped, and `apply` will say how
        return f"{step.edit} {step.request}"


def as_recipe(source: Recipe | PathLike | Mapping[str, Any]) -> Recipe:
    """A recipe that can be applied."""
    if not isinstance(source, Recipe):
        source = Recipe.from_dict(source) if isinstance(source, Mapping) else Recipe.load(source)
    for number, step in enumerate(source, 1):
        if step.edit not in EDITS:
            raise WorkbenchError(f"Cannot repeat the recipe: {_unknown_edit(number, step.edit)}")
    return source


def _unknown_edit(number: int, kind: str) -> str:
    hint = did_you_mean(kind, EDITS) or f" The edits are {quoted(sorted(EDITS), 30)}."
    return f"step {number} is the unknown edit {kind!r}.{hint} If it is an Edit of your own, define its class first."


def _from_data(data: Any) -> Recipe:
    if data is None:
        raise WorkbenchError("it is empty.")
    if not isinstance(data, Mapping) or data.get("format", FORMAT) != FORMAT:
        raise WorkbenchError("it should be a mapping with 'version: 1' and a list of 'steps'.")
    version = data.get("version")
    if str(version).removesuffix(".0") != str(VERSION):
        newer = isinstance(version, int) and version > VERSION
        advice = "Upgrade model-surgery-workbench to read it." if newer else f"Write 'version: {VERSION}' at the top."
        raise WorkbenchError(f"its format version is {version!r}, and this release reads version {VERSION}. {advice}")
    _only_keys(data, ("format", "version", "model", "steps"), "it")
    if not isinstance(data.get("steps"), list):
        raise WorkbenchError("it needs a list of 'steps'.")
    steps = tuple(_step(number, step) for number, step in enumerate(data["steps"], 1))
    return Recipe(steps, str(data.get("model") or ""))


def _step(number: int, data: Any) -> Step:
    if not isinstance(data, Mapping) or not isinstance(data.get("edit"), str):
        raise WorkbenchError(f"step {number} should be a mapping with an 'edit' and its 'request'.")
    _only_keys(data, ("edit", "request", "result", "weights"), f"step {number}")
    if data["edit"] not in EDITS and "result" not in data:  # a saved step may be of a class that only its author has
        raise WorkbenchError(_unknown_edit(number, data["edit"]))
    parts: list[Any] = [{} if data.get(key) is None else data[key] for key in ("request", "result")]
    if not all(isinstance(part, Mapping) for part in parts):
        raise WorkbenchError(f"the 'request' and 'result' of step {number} should be mappings.")
    weights = data.get("weights") or []
    if not isinstance(weights, list) or not all(map(provenance.is_complete, weights)):
        raise WorkbenchError(f"the 'weights' of step {number} should be a list of mappings, with all their fields.")
    return Step(data["edit"], dict(parts[0]), dict(parts[1]), weights=tuple(weights))


def _only_keys(data: Mapping[str, Any], known: Sequence[str], context: str) -> None:
    for key in data:
        if key not in known:
            hint = did_you_mean(str(key), known) or f" It may have {quoted(known)}."
            raise WorkbenchError(f"{context} has the unknown key {key!r}.{hint}")


@contextmanager
def naming_step(number: int, step: Step, recipe: Recipe, model: str) -> Iterator[None]:
    """Say which step an error came from. A step's data is anyone's, so a wrong type in it is the user's error too."""
    try:
        yield
    except (WorkbenchError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = error if isinstance(error, WorkbenchError) else f"It is malformed ({describe_error(error)})."
        other = (
            f" The recipe is for a {recipe.model}, and this is a {model}." if recipe.model not in ("", model) else ""
        )
        raise WorkbenchError(
            f"Step {number} of the recipe ({step.edit}): {cause}{other} Nothing was changed."
        ) from error
