"""Where the zeros of a tensor are, as a small picture."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SIZE = (96, 256)
_CORNER = (24, 64)


def zero_map(tensor: Tensor, *, close_up: bool = False) -> NDArray[np.float32]:
    """The share of zeros in each cell of a grid over the tensor, or with `close_up` its first entries one by one.

    A row is an entry of the first axis. A kernel's input channels lie side by side, as N:M patterns run.
    """
    values = torch.atleast_2d(tensor.detach()).movedim(1, -1)
    rows, columns = len(values), math.prod(values.shape[1:])
    if close_up:
        return np.asarray((values[: _CORNER[0]].flatten(1)[:, : _CORNER[1]] == 0).cpu(), np.float32)
    bands = values.tensor_split(min(rows, _SIZE[0]))
    shares = torch.stack([(band == 0).flatten(1).mean(0, dtype=torch.float32) for band in bands])
    return torch.nn.functional.adaptive_avg_pool1d(shares, min(columns, _SIZE[1])).cpu().numpy()
