"""A recipe: the edits made to a model, as data."""

import copy
import dataclasses
import html
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from workbench.base.errors import WorkbenchError, describe_error, did_you_mean, quoted
from workbench.base.files import PathLike, as_path, atomic_write
from workbench.editing import recipe_text
from workbench.surgery.edit import EDITS, Data

FORMAT = "workbench-recipe"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Step:
    """`request` is what was asked, with every default resolved. `result` is what came of it on that model."""

    edit: str
    request: Data
    result: Data = dataclasses.field(default_factory=dict)
    _callables: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def code(self) -> str:
        return EDITS[self.edit].code(self.request, self.result)


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """Steps in order, and the class of the model that they were made on."""

    steps: Sequence[Step] = ()
    model: str = ""

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def to_dict(self) -> Data:
        """The recipe as plain data, in the layout of its file."""
        steps = [{"edit": step.edit, "request": step.request, "result": step.result} for step in self.steps]
        return copy.deepcopy({"format": FORMAT, "version": VERSION, "model": self.model, "steps": steps})

    def to_yaml(self) -> str:
        """The text of a YAML file."""
        return recipe_text.to_yaml(self.to_dict())

    def to_json(self) -> str:
        """The text of a JSON file."""
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def save(self, path: PathLike) -> None:
        """Write JSON if the name ends in .json, and YAML otherwise."""
        text = self.to_json() if as_path(path).suffix.lower() == ".json" else self.to_yaml()
        with atomic_write(path) as partial:
            partial.write_text(text, encoding="utf-8", newline="\n")

    @staticmethod
    def load(path: PathLike) -> "Recipe":
        """Read a YAML or JSON file, or the recipe in a folder that `Workbench.save` wrote."""
        file = as_path(path)
        try:
            with (file / "recipe.yaml" if file.is_dir() else file).open("rb") as opened:
                raw = opened.read(recipe_text.MAX_BYTES + 1)
            if len(raw) > recipe_text.MAX_BYTES:
                raise WorkbenchError(f"it is over the limit of {recipe_text.MAX_BYTES >> 20} MB.")
            return _from_data(recipe_text.parse(raw))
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


def _outline(step: Step) -> str:
    try:
        return step.code
    except (
        WorkbenchError,
        LookupError,
        TypeError,
        AttributeError,
    ):  # typed by hand, and `apply` will say what is wrong
        return f"{step.edit} {step.request}"


def as_recipe(source: Recipe | PathLike | Mapping[str, Any]) -> Recipe:
    if isinstance(source, Recipe):
        return source
    return Recipe.from_dict(source) if isinstance(source, Mapping) else Recipe.load(source)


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
    _only_keys(data, ("edit", "request", "result"), f"step {number}")
    if data["edit"] not in EDITS:
        hint = did_you_mean(data["edit"], EDITS) or f" The edits are {quoted(sorted(EDITS), 30)}."
        raise WorkbenchError(f"step {number} is the unknown edit {data['edit']!r}.{hint}")
    parts: list[Any] = [{} if data.get(key) is None else data[key] for key in ("request", "result")]
    if not all(isinstance(part, Mapping) for part in parts):
        raise WorkbenchError(f"the 'request' and 'result' of step {number} should be mappings.")
    return Step(data["edit"], dict(parts[0]), dict(parts[1]))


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
