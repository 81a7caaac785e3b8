"""Rename, drop and cast a checkpoint's tensors and write them as safetensors, with no model."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.files import OverwriteRule, PathLike, atomic_write
from workbench.checkpoints.companions.combining import after_dropping, combined
from workbench.checkpoints.companions.converting import dequantized_by, require_whole_after_renaming
from workbench.checkpoints.companions.group import Group, Origin
from workbench.checkpoints.companions.quantized import find_quantized
from workbench.checkpoints.reader import Source, droppable, read_checkpoint, weights_of
from workbench.checkpoints.rules import Patterns, Rules, apply_rules, as_patterns, as_rules, matching
from workbench.checkpoints.sharded.writer import KIND, metadata_of, write_safetensors
from workbench.checkpoints.stored import StoredTensor, Tensors, dtype_name, refusal
from workbench.integrations.origins import pretrained_files
from workbench.model.structure.tree import Tree
from workbench.tensors.casting import can_hold

DType = torch.dtype | str
_SHORT_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}


def _as_dtype(dtype: object) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    found = vars(torch).get(_SHORT_NAMES.get(name, name))
    if not isinstance(found, torch.dtype):
        raise WorkbenchError(f"{dtype!r} is not a dtype. Use one such as torch.float16 or 'bfloat16'.")
    return found


class _Cast(StoredTensor):
    __slots__ = ("name", "original")

    def __init__(self, name: str, original: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(original.shape, dtype, lambda: original.values().to(dtype))
        self.name, self.original = name, original

    def chunks(self) -> Iterator[Tensor]:
        for chunk in self.original.chunks():
            if not can_hold(self.dtype, chunk):
                raise WorkbenchError(
                    f"{self.name!r} has values that {dtype_name(self.dtype)} cannot hold. Use a dtype with a wider "
                    f"range, such as bfloat16, or give that tensor its own: dtype={{'*': ..., {self.name!r}: ...}}."
                )
            yield chunk.to(self.dtype)


def _goals(
    tensors: Tensors, dtype: DType | Mapping[str, DType] | None, place: str, codes: Container[str] = ()
) -> dict[str, torch.dtype]:
    """The dtype asked for each tensor that can take it. `codes` count as the floats that they stand for."""
    goals = {}
    casts = dtype if isinstance(dtype, Mapping) else {} if dtype is None else {"*": dtype}
    for pattern, wanted in casts.items():
        goal = _as_dtype(wanted)
        for name in matching(str(pattern), tensors, place):
            present = tensors[name].dtype
            is_real = present.is_floating_point or str(present).startswith("torch.q") or name in codes
            if is_real or (isinstance(dtype, Mapping) and not goal.is_floating_point):
                goals[name] = goal
    return goals


def _cast(tensors: Tensors, goals: Mapping[str, torch.dtype]) -> dict[str, StoredTensor]:
    return {
        name: tensor if goals.get(name, tensor.dtype) == tensor.dtype else _Cast(name, tensor, goals[name])
        for name, tensor in tensors.items()
    }


def cast_tensors(tensors: Tensors, dtype: DType | Mapping[str, DType] | None, place: str) -> dict[str, StoredTensor]:
    """For a copy that keeps its names and its config, and so cannot dequantize."""
    groups = list(find_quantized(tensors, Origin(lambda _: {}))) if dtype is not None else []
    goals = _goals(tensors, dtype, place, {group.main for group in groups})
    if found := dequantized_by(goals, groups):
        raise WorkbenchError(
            f"dtype= would cast the codes of {quoted(group.name for group in found)} without their scales. "
            "Dequantize the source first, with convert_checkpoint(source, file, dtype=...)."
        )
    return _cast(tensors, goals)


def _cast_with_companions(
    tensors: Tensors, groups: list[Group], dtype: DType | Mapping[str, DType] | None, place: str
) -> tuple[Tensors, list[Group]]:
    """A cast of codes writes the weight that they stand for, and no scales. Also gives the groups that are left."""
    goals = _goals(tensors, dtype, place, {group.main for group in groups if group.is_quantized})
    plain = dequantized_by(goals, groups)
    goals |= {group.name: goals[group.main] for group in plain}
    result, gone = _cast(combined(tensors, plain), goals), set(plain)
    return result, [group for group in groups if group not in gone]


def convert(
    source: Source,
    destination: PathLike,
    *,
    rename: Rules | None = None,
    drop: Patterns | None = None,
    dtype: DType | Mapping[str, DType] | None = None,
    ema: bool = False,
    key: str | None = None,
    overwrite: bool = False,
) -> None:
    checkpoint = read_checkpoint(source, ema=ema, key=key)
    tensors = weights_of(checkpoint)
    known = dict.fromkeys(droppable(checkpoint))
    dropped = {name for pattern in as_patterns(drop) for name in matching(pattern, known, checkpoint.name)}
    kept, groups = after_dropping(tensors, checkpoint._groups, dropped)
    if not kept:
        raise WorkbenchError(f"drop={drop!r} leaves no tensor of '{checkpoint.name}'. Narrow it.")
    for name, tensor in kept.items():
        if tensor.problem:
            raise refusal(name, tensor.problem)
    kept, groups = _cast_with_companions(kept, groups, dtype, checkpoint.name)
    names = apply_rules(as_rules(rename), kept, checkpoint.name)
    require_whole_after_renaming(kept, groups, names)
    # What marks the source as part of a saved model is not true of the result.
    metadata = {k: v for k, v in checkpoint.metadata.items() if isinstance(v, str) and not k.startswith("workbench")}
    kind = "a converted checkpoint"
    root = checkpoint._contents.root
    sources = pretrained_files(Tree(root)) if isinstance(root, nn.Module) else checkpoint.files
    rule = OverwriteRule(kind, lambda path: metadata_of(path).get(KIND) == "converted", overwrite, sources)
    with atomic_write(destination, rule) as partial:
        write_safetensors(partial, {names[name]: each for name, each in kept.items()}, metadata | {KIND: "converted"})
