"""Writes a packed folder in a way that transformers is seen to read."""

import contextlib
import importlib.util
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.base.errors import WorkbenchError, quoted
from workbench.base.formatting import bytes_text, counted
from workbench.base.optional import install_advice
from workbench.integrations.key_conversions import never_saved, plan_to_files
from workbench.integrations.serving import vllm_obstacle
from workbench.model.state.grid import Grid
from workbench.model.structure.tree import Tree
from workbench.saving.pretrained import writing
from workbench.saving.pretrained.packing.choosing import packable
from workbench.saving.pretrained.packing.format import file_tensors, quantization_config
from workbench.saving.pretrained.packing.regridding import packed_bytes, symmetric_bits, unified
from workbench.saving.pretrained.plain import PlainModel
from workbench.tensors.comparing import relative_error

_EXPERTS = "transformers reads all fused experts by one scheme, with no zero points"
_AT_LOADING = "transformers has to unpack this architecture as it loads, which it does by one scheme"


def write_packed(plain: PlainModel, grids: Mapping[str, tuple[Tensor, Grid]], staging: Path, live: Any) -> nn.Module:
    """Returns the model as transformers has loaded and unpacked it. Its costs join the plain model's notes."""
    tree = Tree(plain.model)
    left_out = {*never_saved(tree), *(getattr(plain.model, "all_tied_weights_keys", None) or ())}
    tensors = {name: each for name, each in plain.model.state_dict().items() if name not in left_out}
    files = plan_to_files(tree, {name: each.to("meta") for name, each in tensors.items()})
    chosen = packable(plain, grids, files, plain.notes)
    if importlib.util.find_spec("compressed_tensors") is None:
        raise WorkbenchError(f"Packing needs compressed-tensors. {install_advice('compressed-tensors')}")
    failures = []
    for at_loading, stored in _ways(plain.model, chosen):
        config = quantization_config(plain.model, stored, files) | ({"dequantize": True} if at_loading else {})
        writing.write(plain, staging, (file_tensors(tensors, stored, files), config))
        try:
            loaded = _unpacked(plain, staging, live, stored)
        except WorkbenchError as failure:
            failures.append(failure)
        else:
            plain.notes += _notes(plain.model, tensors, chosen, stored, at_loading)
            return loaded
    rounds = any(grid.scheme.activations for grid in chosen.values())
    advice = "Quantize without activations, or use" if rounds else "Call wb.release_grids() to write floats, or use"
    raise WorkbenchError(f"{str(failures[0]).partition(' Use wb.')[0]} {advice} wb.export().") from failures[0]


def _has_other_entries(model: Any) -> bool:
    """Whether parts of it are called alone, as `generate` calls an encoder."""
    return bool(getattr(model.config, "is_encoder_decoder", False) or model.config.sub_configs)


def _ways(model: Any, grids: Mapping[str, Grid]) -> list[tuple[bool, dict[str, Grid]]]:
    """Whether it is unpacked at loading, and the grids as they are stored. The better way comes first.

    By default transformers unpacks at the model's first call. Some architectures read their weights before that.
    """
    experts = {name: grid for name, grid in grids.items() if 0 not in grid.scheme.axes}
    ways = [(False, {**grids, **unified(experts, symmetric=True)})]
    schemes = [grid.scheme for grid in grids.values()]
    if not any(each.activations or (experts and symmetric_bits(each) > 8) for each in schemes):
        ways.append((True, unified(grids, symmetric=bool(experts))))
    return ways[::-1] if _has_other_entries(model) else ways


def _unpacked(plain: PlainModel, staging: Path, live: Any, grids: Mapping[str, Grid]) -> nn.Module:
    """Every tensor is compared, since the example inputs may not reach every layer or expert."""
    from compressed_tensors.offload import as_single_threaded

    with contextlib.redirect_stderr(io.StringIO()), as_single_threaded():  # its progress bars have no switch
        loaded: Any = writing.read_back(plain, staging, live)
        if quantizer := getattr(loaded, "hf_quantizer", None):
            with writing.library_call(plain.library, "unpack what it wrote"):
                quantizer.compressor.decompress_model(loaded)
    theirs, rounding = loaded.state_dict(), {f"{path}.weight" for path, _ in _rounding_layers(loaded)}
    wrong = [name for name, grid in grids.items() if grid.scheme.activations != (name in rounding)]
    ours = plain.model.state_dict()
    saved = sorted(ours.keys() - never_saved(Tree(plain.model)))
    wrong += [name for name in saved if not (name in theirs and _same(theirs[name], ours[name]))]
    if wrong:
        raise WorkbenchError(f"Nothing was written: loaded from the packed folder, {quoted(wrong, 3)} differ.")
    assert isinstance(loaded, nn.Module)
    return loaded


def _same(loaded: Tensor, ours: Tensor) -> bool:
    """transformers may keep a layer in another dtype."""
    return loaded.shape == ours.shape and torch.equal(loaded, ours.to(loaded.dtype))


def _rounding_layers(loaded: nn.Module) -> list[tuple[str, Any]]:
    layers = ((path, module, getattr(module, "quantization_scheme", None)) for path, module in loaded.named_modules())
    return [(path, module) for path, module, scheme in layers if scheme and scheme.input_activations]


def rounding_noise(loaded: nn.Module, run: Callable[[], list[Tensor]]) -> float:
    """How far its int8 activations move the output. A last bit of a sum can tip a code, so runs differ by as much."""
    if not (layers := _rounding_layers(loaded)):
        return 0.0
    with contextlib.ExitStack() as stack:
        for _, layer in layers:
            stack.callback(delattr, layer, "quantization_enabled")
            layer.quantization_enabled = False
        exact = run()
    return max(map(relative_error, run(), exact))


def _notes(
    model: Any, tensors: Mapping[str, Tensor], grids: Mapping[str, Grid], stored: Mapping[str, Grid], at_loading: bool
) -> list[str]:
    def size(of: Mapping[str, Grid]) -> int:
        return sum(packed_bytes(grid.scheme, tensors[name]) for name, grid in of.items())

    floats, schemes = sum(tensors[name].nbytes for name in grids), {n: grid.scheme for n, grid in stored.items()}
    notes = [
        f"Packed {counted(len(grids), 'tensor')} from {bytes_text(floats)} into {bytes_text(size(stored))}. "
        "transformers needs the compressed-tensors package to load them, and computes in floats."
    ]
    if wider := [name for name in grids if schemes[name] != grids[name].scheme]:
        notes.append(
            f"Stored {quoted(wider, 3)} exactly in {schemes[wider[0]].bits} bits, which takes "
            f"{bytes_text(max(0, size(stored) - size(grids)))} more: {_AT_LOADING if at_loading else _EXPERTS}."
        )
    if not at_loading and len({each for each in schemes.values() if 0 in each.axes}) > 1:
        notes.append("Do not load it with dequantize=True: transformers then reads every layer by the first scheme.")
    if not at_loading and _has_other_entries(model):
        notes.append("transformers unpacks it at its first call. Make one before generate(), or before calling a part.")
    if obstacle := vllm_obstacle(model, schemes):
        notes.append(f"vLLM will not read it: {obstacle}.")
    return notes
