"""The paths under which stored files name our classes and hooks. Moving one of them means adding a row here.

A whole-model pickle names each class by its module, and so does a recipe whose target was a class.
"""

import pkgutil
import sys
from types import ModuleType

_MOVED = {
    "surgery.channels.attention.SlimMultiheadAttention": "model.state.attention.SlimMultiheadAttention",
    "surgery.held_norms.StayInEval": "model.state.held_norms.StayInEval",
    "surgery.held_rows.RowHolder": "model.state.parameter_constraints.Holder",
    "surgery.masks.MaskHolder": "model.state.parameter_constraints.Holder",
    "surgery.rebuilding.features.FeatureModel": "surgery.assembling.features.FeatureModel",
    "surgery.rebuilding.features.Tap": "surgery.assembling.features.Tap",
    "surgery.rebuilding.inserting.Extended": "surgery.inserting.Extended",
    "surgery.rebuilding.lora_layer.LoRA": "model.state.lora_layer.LoRA",
    "surgery.rebuilding.lora_layer.add_update": "model.state.lora_layer.add_update",
    "surgery.rebuilding.lora_layer.lend_weights": "model.state.lora_layer.lend_weights",
    "surgery.rebuilding.lora_layer.take_weights_back": "model.state.lora_layer.take_weights_back",
    "surgery.rebuilding.low_rank.Factorized": "surgery.low_rank.Factorized",
    "surgery.rebuilding.recomputing.Recomputed": "model.state.recomputing.Recomputed",
    "surgery.rebuilding.saving_copies.SavesCopies": "surgery.library_saving.SavePretrained",
    "surgery.replacing.frozen_batch_norm.FrozenBatchNorm": "model.state.frozen_batch_norm.FrozenBatchNorm",
    "training.half_model.CastInputs": "model.state.casts.CastInputs",
    "training.half_model.CastOutput": "model.state.casts.CastOutput",
}
MOVED = {f"workbench.{old}": f"workbench.{new}" for old, new in _MOVED.items()}


def register_old_paths() -> None:
    """Let pickle find each old path. It imports `workbench` first, and then looks in `sys.modules`."""
    for old, new in MOVED.items():
        module, _, name = old.rpartition(".")
        setattr(_module(module), name, pkgutil.resolve_name(new))


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]
