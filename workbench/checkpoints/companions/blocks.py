"""Which values share a scale."""

import math
from typing import Any

from workbench.checkpoints.companions.group import Origin
from workbench.checkpoints.datafile import reading
from workbench.checkpoints.stored import Shape

_DEEPSEEK_BLOCK = 128


def block_of(shape: Shape, grid: Shape, origin: Origin, *, is_float8: bool = False) -> Shape | None:
    """How many values along each axis share a scale."""
    if not math.prod(shape) or not math.prod(grid):
        return None
    if math.prod(grid) == 1:
        return shape
    if grid == shape[: len(grid)]:
        return (1,) * len(grid) + shape[len(grid) :]
    if len(grid) != len(shape):
        return None
    stated = _stated_blocks(origin.config("config.json"))
    for block in stated:
        block = (1,) * (len(shape) - 2) + block
        if all(math.ceil(size / step) == count for size, step, count in zip(shape, block, grid, strict=True)):
            return block
    steps = tuple(_step(size, count, is_float8) for size, count in zip(shape, grid, strict=True))
    return steps if all(steps) else None


def _stated_blocks(config: dict[str, Any]) -> list[Shape]:
    with reading("config.json"):
        settings = config.get("quantization_config") or {}
        blocks = [settings.get("weight_block_size")]
        for scheme in (settings.get("config_groups") or {}).values():
            weights = scheme.get("weights") or {}
            blocks += [weights.get("block_structure"), [1, weights.get("group_size")]]
    pairs = (tuple(block) for block in blocks if isinstance(block, list) and len(block) == 2)
    return [pair for pair in pairs if all(type(step) is int and step > 0 for step in pair)]


def _step(size: int, count: int, is_float8: bool) -> int:
    """0 if it is open to doubt: 24 values under two scales may be 12 + 12, or 16 + 8."""
    if count == 1:
        return size
    if is_float8 and math.ceil(size / _DEEPSEEK_BLOCK) == count:
        return _DEEPSEEK_BLOCK
    steps = {step for step in (size // count, *(1 << power for power in range(20))) if step}
    fitting = [step for step in steps if math.ceil(size / step) == count]
    return fitting[0] if len(fitting) == 1 else 0
