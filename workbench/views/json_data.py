"""Values as JSON can hold them."""

import math
from typing import Any

import numpy as np


def as_json_data(value: Any) -> Any:
    """With arrays as lists, and None for numbers that JSON cannot hold."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "f" or np.isfinite(value).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json_data(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
