"""Writing a plain model with its own library, and having that library read it back."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, describe_error, quoted
from workbench.integrations.configs.building import quietly
from workbench.integrations.configs.fields import has_eager_attention
from workbench.model.running.observing import keeping_random_state
from workbench.saving.pretrained.plain import PlainModel

_CONFIG = "config.json"
_NOT_FOR_OTHERS = ("_name_or_path", "auto_map")  # a path on this machine, and code that the class does not need


def write(plain: PlainModel, staging: Path, packed: tuple[dict[str, Tensor], dict[str, Any]] | None = None) -> None:
    """`packed` has the tensors as the files are to hold them, and their `quantization_config`."""
    options = {"state_dict": packed[0], "save_original_format": False} if packed else {}
    with library_call(plain.library, "write it"):
        plain.model.save_pretrained(staging, **options)
    settings = json.loads((staging / _CONFIG).read_text("utf-8"), object_hook=_for_others)
    settings |= {"quantization_config": packed[1]} if packed else {}
    (staging / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def _for_others(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _NOT_FOR_OTHERS}


def read_back(plain: PlainModel, staging: Path, live: Any) -> nn.Module:
    """On the CPU, as a stranger would load it, but for the attention kernel: some leave out what eager applies."""
    options: dict[str, Any] = {"output_loading_info": True, "local_files_only": True}
    if plain.library == "diffusers":
        options["torch_dtype"] = plain.model.dtype
    elif has_eager_attention(live.config):
        options["attn_implementation"] = "eager"
    with library_call(plain.library, "load what it wrote"), keeping_random_state(live):
        loaded, found = type(plain.model).from_pretrained(staging, **options)
    for problem in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if names := found.get(problem):
            raise WorkbenchError(
                f"Nothing was written: on loading, {plain.library} reports the {problem.replace('_', ' ')} "
                f"{quoted(sorted(map(str, names)), 3)}. Use wb.save() or wb.export()."
            )
    assert isinstance(loaded, nn.Module)
    return loaded.eval()


@contextmanager
def library_call(library: str, purpose: str) -> Iterator[None]:
    """With no logs and no bars."""
    bars = sys.modules[library].utils.logging
    with ExitStack() as stack:
        if bars.is_progress_bar_enabled():
            stack.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
        try:
            with quietly():
                yield
        except WorkbenchError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise WorkbenchError(
                f"Nothing was written: {library} cannot {purpose} ({describe_error(error)})."
            ) from error
