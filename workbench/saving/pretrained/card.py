"""The model card. Whatever a user, a model or a file named stays text, and no path of this machine is in it."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.model.running.example import Example
from workbench.saving.pretrained.figures import Figure
from workbench.surgery.edit import EDITS
from workbench.surgery.lineage import PastStep
from workbench.tensors.batches import named_tensors

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PATH = re.compile(r"[/\\]|^~|\.(safetensors|pth?|bin|ckpt|npz|json|yaml|gguf)$")
_FILE_OPTIONS = re.compile(r"source|path|folder|file|base|checkpoint|teacher|donor")
_LONGEST = 60  # characters of one value
_MOST_EDITS = 30


def model_card(
    live: Any,
    plain: Any,
    steps: Sequence[PastStep],
    figures: Sequence[Figure],
    example: Example,
    notes: Iterable[str],
    *,
    is_packed: bool = False,
) -> str:
    library, kind = type(plain).__module__.partition(".")[0], type(plain).__name__
    base, needs = _hub_name(live), "and compressed-tensors" if is_packed else "alone"
    header = ["---", f"library_name: {library}", *[f"base_model: {json.dumps(base)}"] * bool(base), "---"]
    origin = f"An edited {_code(base)}" if base else "An edited model"
    edits = [f"{number}. {_code(_call(step))}" for number, step in enumerate(steps[:_MOST_EDITS], 1)]
    edits += [f"\nAnd {len(steps) - _MOST_EDITS:,} more."] * (len(steps) > _MOST_EDITS)
    shapes = ", ".join(dict.fromkeys(str(list(tensor.shape)) for _, tensor in named_tensors(example.inputs)))
    sections = [
        "\n".join(header),
        f"# {kind}",
        f"{origin}, made with model-surgery-workbench. It loads with {library} {needs}.",
        f'```python\nfrom {library} import {kind}\n\nmodel = {kind}.from_pretrained("path/to/this/folder")\n```',
        "## Edits",
        "\n".join(edits) or "None.",
        *(_text(note) for note in notes),
        "## Before and after",
        "\n".join(
            ["| | Before | After |", "|---|---|---|", *(f"| {' | '.join(map(_text, row))} |" for row in figures)]
        ),
        '"After" is this folder, loaded back. '
        + f"Time is the median on inputs of shape {_text(shapes)}." * bool(shapes),
    ]
    return "\n\n".join(section.rstrip() for section in sections) + "\n"


def _hub_name(model: Any) -> str:
    """A relative path looks like a name, so it counts only if the hub's cache has it."""
    from huggingface_hub import try_to_load_from_cache

    name = str(getattr(model.config, "_name_or_path", ""))
    if not _HUB_NAME.fullmatch(name) or os.path.exists(name):
        return ""
    try:
        files = (try_to_load_from_cache(name, file) for file in ("config.json", "model_index.json"))
        return name if any(isinstance(file, str) for file in files) else ""
    except ValueError:
        return ""


def _call(step: PastStep) -> str:
    """The options that were changed from their defaults and are short enough to read."""
    if not step.request:
        return f"{step.edit}(…)"
    defaults = EDITS.get(step.edit)
    given = {name: value for name, value in step.request.items() if value not in (None, "", {}, [])}
    given = {name: value for name, value in given.items() if name != "seed" and value != getattr(defaults, name, None)}
    return f"{step.edit}({', '.join(f'{name}={_value(name, value)}' for name, value in given.items())})"


def _value(name: str, value: Any) -> str:
    is_private = _FILE_OPTIONS.search(name) or any(_PATH.search(text) for text in _texts(value))
    if is_private or len(repr(value)) > _LONGEST:
        return f"[… {len(value):,} in all]" if isinstance(value, list | tuple) else "…"
    return repr(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts([*value, *value.values()])
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _text(text: str) -> str:
    """No Markdown, HTML, link or formula."""
    return re.sub(r"[\\`*_\[\]<>|&#~$@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))
