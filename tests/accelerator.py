"""The device of the tests marked `accelerator`: the stand-in if its plugin is loaded, or else a GPU."""

import torch

IS_STAND_IN = hasattr(torch, "standin")
ACCELERATOR = "standin" if IS_STAND_IN else "cuda"
