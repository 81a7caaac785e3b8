"""Checks of the options that users type, in a call, a form or a recipe."""

import hashlib
import math
import numbers
import secrets
from collections.abc import Collection
from contextlib import suppress

from workbench.base.errors import WorkbenchError, quoted


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, str):  # PyYAML reads `1e-3` in a user's own config as text
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
        if math.isfinite(result) and low <= result <= high:
            return result
    span = f"from {low:g} to {high:g}" if math.isfinite(high) else f"of {low:g} or more"
    raise WorkbenchError(f"{name} must be a number {span}, but it is {value!r}.")


def share(name: str, value: object) -> float:
    if isinstance(value, int | float) and 1 < value <= 100:
        raise WorkbenchError(
            f"{name} must be a number from 0 to 1, but it is {value!r}. For {value:g}%, use {value / 100:g}."
        )
    return number(name, value, high=1)


def whole_number(name: str, value: object, low: int = 0) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 100:
        value = int(value)
    if isinstance(value, float) and value.is_integer():  # such as a budget of 2e9
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise WorkbenchError(f"{name} must be a whole number of {low} or more, but it is {value!r}.")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise WorkbenchError(f"{name} must be True or False, but it is {value!r}.")


def choice(name: str, value: object, allowed: Collection[str]) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    raise WorkbenchError(f"{name} must be {quoted(allowed, limit=20, last='or')}, but it is {value!r}.")


def seed_or_new(seed: object) -> int:
    """The given seed, or a new one that does not disturb PyTorch's random state."""
    return secrets.randbelow(2**31) if seed is None else whole_number("seed", seed)


def seed_for(seed: int, name: str) -> int:
    """A seed of its own for each layer, so that its draw does not depend on which others are in the target."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:7])
