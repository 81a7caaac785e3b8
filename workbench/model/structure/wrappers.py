"""The wrappers that parallelism, compilation and quantization put around a model, and what they add to its names."""

import re
from collections.abc import Iterable

COMPILED = "_orig_mod"
# By the name of a wrapper's class, the attribute that holds what it wraps.
WRAPPED_CHILD = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": COMPILED,
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "QuantWrapper": "module",
    "QATWrapper": "forward_fn",
}
# Where PyTorch's AveragedModel, timm's ModelEma and ema-pytorch keep their copy.
EMA_ATTRIBUTES = ("module", "ema", "ema_model")


def _as_parts(attributes: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<![^.])({'|'.join(dict.fromkeys(attributes))})\.")


# A name in a file does not say what class each part had, so only the private attributes are surely wrappers.
WRAPPER_PARTS = _as_parts(attribute for attribute in WRAPPED_CHILD.values() if attribute.startswith("_"))
ANY_WRAPPER_PART = _as_parts(WRAPPED_CHILD.values())


def without_wrappers(names: Iterable[str]) -> dict[str, str]:
    """Each name without the parts that wrappers add. If that would merge two names, none changes."""
    clean = {name: WRAPPER_PARTS.sub("", name) if "_mod" in name else name for name in names}
    # `module` is also an ordinary name, so it goes only when it leads every name. AveragedModel adds one buffer.
    while (inner := [name for name in clean.values() if name != "n_averaged"]) and all(
        name.startswith("module.") for name in inner
    ):
        clean = {name: short.removeprefix("module.") for name, short in clean.items()}
    return clean if len(set(clean.values())) == len(clean) else {name: name for name in clean}
