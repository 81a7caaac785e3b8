"""The tensors and the `quantization_config` of a packed folder, made by the compressed-tensors package."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.integrations.key_conversions import ConversionPlan
from workbench.model.state.grid import Grid, Scheme
from workbench.saving.pretrained.packing.choosing import experts_conversion


def _format(scheme: Scheme) -> str:
    """vLLM's int8 arithmetic reads one code to a byte."""
    return "int-quantized" if scheme.activations and scheme.bits == 8 else "pack-quantized"


def _their_scheme(scheme: Scheme, targets: list[str]) -> Any:
    from compressed_tensors.quantization import QuantizationScheme

    layout = {"strategy": "group" if scheme.group_size else "channel", "group_size": scheme.group_size}
    weights = {"num_bits": scheme.bits, "symmetric": scheme.symmetric, **layout}
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True} if scheme.activations else None
    return QuantizationScheme.model_validate(
        {"targets": targets, "weights": weights, "input_activations": inputs, "format": _format(scheme)}
    )


def file_tensors(tensors: Mapping[str, Tensor], grids: Mapping[str, Grid], files: ConversionPlan) -> dict[str, Tensor]:
    """Under the names of the hub. What else transformers would split or join stays as in its modules.

    Under this format, its conversions take only packed tensors.
    """
    written = {files.renames.get(name, name): each for name, each in tensors.items() if name not in grids}
    for name, grid in grids.items():
        parts = grid.codes(tensors[name]), grid.scales.to(tensors[name].dtype), grid.zero_points
        conversion = experts_conversion(name, files) if 0 not in grid.scheme.axes else None
        split = [conversion.run([each]) if conversion else {files.renames.get(name, name): each} for each in parts]
        for key in split[0]:
            packed = _compressed(grid.scheme, *(each[key] for each in split))
            written |= {key.removesuffix("weight") + part: each for part, each in packed.items()}
    return written


def _compressed(scheme: Scheme, codes: Tensor, scales: Tensor, zero_points: Tensor) -> dict[str, Tensor]:
    """The package rounds again. With scales of 1 it gets our codes back, which in bfloat16 it might not."""
    from compressed_tensors.compressors import BaseCompressor

    steps = codes.float().unflatten(1, (scales.shape[1], -1)).sub_(zero_points[:, :, None]).flatten(1)
    layer = {"weight": steps, "weight_scale": torch.ones_like(scales).float(), "weight_zero_point": zero_points}
    packed = BaseCompressor.get_value_from_registry(_format(scheme)).compress(layer, _their_scheme(scheme, []))
    return {key: each.to("cpu", copy=True).contiguous() for key, each in {**packed, "weight_scale": scales}.items()}


def quantization_config(model: Any, grids: Mapping[str, Grid], files: ConversionPlan) -> dict[str, Any]:
    import compressed_tensors
    from compressed_tensors.quantization import QuantizationConfig

    names: dict[Scheme, list[str]] = defaultdict(list)
    # transformers gives the experts the first scheme that mentions experts, as that of a shared expert may.
    for name in sorted(grids, key=lambda name: (0 in grids[name].scheme.axes, -grids[name].scheme.bits)):
        names[grids[name].scheme].append(name)
    groups = [_their_scheme(scheme, _targets(scheme, own, model, files)) for scheme, own in names.items()]
    floats = [f"{path}.weight" for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    floats = [each for name in floats if name not in grids for each in (name, files.renames.get(name, name))]
    formats = set(map(_format, names))
    config = QuantizationConfig(
        config_groups={f"group_{number}": group for number, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[name.removesuffix(".weight") for name in dict.fromkeys(floats)],
    )
    return {**config.model_dump(mode="json"), "version": compressed_tensors.__version__}


def _targets(scheme: Scheme, names: Iterable[str], model: Any, files: ConversionPlan) -> list[str]:
    """A pattern for each kind of layer, with the numbers of its blocks.

    It also matches under another head, which adds or drops the base model's prefix, and by the name that vLLM knows.
    """
    prefix = f"{model.base_model_prefix}."
    blocks: dict[str, dict[str, None]] = defaultdict(dict)

    def pattern(path: str) -> str:
        is_inside = model.base_model is model or path.startswith(prefix)
        return f"({re.escape(prefix)})?" * is_inside + re.escape(path.removeprefix(prefix))

    for name in names:
        if conversion := None if 0 in scheme.axes else experts_conversion(name, files):
            paths, below = (
                [name.rpartition(".")[0], re.sub(r"(.*)\.\d+\..*", r"\1", min(conversion.outputs))],
                r"(\..+)?",
            )
        else:
            paths, below = [each.removesuffix(".weight") for each in (name, files.renames.get(name, name))], ""
        number = next((part for part in paths[0].split(".")[1:-1] if part.isdecimal()), "")
        patterns = dict.fromkeys(pattern(path.replace(f".{number}.", ".#.", 1)) for path in paths)
        blocks[f"re:({'|'.join(patterns)}){below}$"][number] = None
    return [target.replace(re.escape("#"), f"({'|'.join(numbers)})") for target, numbers in blocks.items()]
