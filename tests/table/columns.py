"""The columns of the table: every edit, with targets that no rule ties to a model."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from tests import zoo
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree


@dataclass(frozen=True)
class Column:
    """`prepare` and `edit` get a workbench and the row. `shows(model, before)` says that the edit did its work."""

    kind: str
    edit: Callable
    prepare: Callable = lambda wb, row: None
    shows: Callable = lambda model, before: True  # beyond that something has changed, which every cell must show
    keeps_output: bool = False
    hands_off: bool = False  # through `wb.save_pretrained`, where others go through the model's own


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def zeros(model):
    return sum(int((parameter == 0).sum()) for parameter in model.parameters())


def smaller(model, before):
    return size(model) < before.size


def larger(model, before):
    return size(model) > before.size


def fewer_tensors(model, before):
    return len(model.state_dict()) < before.tensor_count


def is_plain(model, before):
    return not surgery.get_masks(model) and not any(".lora." in key or "_lora." in key for key in model.state_dict())


def half_is_zero(model, before):
    masks = surgery.get_masks(model).values()
    pruned = sum(int((~mask).sum()) for mask in masks)
    return zeros(model) >= pruned > 0.2 * size(model) and abs(pruned / sum(map(torch.numel, masks)) - 0.5) < 0.02


def on_grids(model, before):
    weights = [(model.get_parameter(name), grid) for name, grid in GRIDS.by_name(Tree(model)).items()]
    return sum(each.numel() for each, _ in weights) > 0.2 * size(model) and all(g.holds(w) for w, g in weights)


def a_block(wb):
    """The last of the largest two neighbors that have one class and the same shapes. Failing that, one class."""
    found = []
    for path, module in wb.model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            for (_, first), (name, second) in itertools.pairwise(module.named_children()):
                if type(first) is type(second) and second._modules:
                    shapes = [[each.shape for each in block.parameters()] for block in (first, second)]
                    found.append((shapes[0] == shapes[1], size(second), f"{path}.{name}"))
    return max(found)[-1]


def a_layer(wb):
    """The last linear or conv layer of that block."""
    inside = wb.select(a_block(wb), "kind:quantizable").roots
    return [path for path in inside if "lora_" not in path][-1]


def calibrate(wb, row):
    wb.calibrate([row.inputs(seed) for seed in (1, 2)], augment=False)


def trained_lora(wb, row):
    wb.add_lora(rank=2, seed=0)
    with torch.no_grad():
        for name, parameter in wb.model.named_parameters():
            if name.endswith("lora.B"):
                parameter.normal_(0, 0.05)


def saved_adapter(wb, row):
    tuned = Workbench(row.model(), row.inputs())
    trained_lora(tuned, row)
    tuned.save_adapter(_folder().name)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def pruned_with_lora(wb, row):
    wb.prune(amount=0.5)
    with suppress(WorkbenchError):  # the masks are still there to strip
        trained_lora(wb, row)


def unmasked_zeros(wb, row):
    wb.prune(amount=0.5)
    wb.release_masks()


def one_more_channel(wb, row):
    convs = [each for each in wb.model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d)]
    return wb.set_input_channels(convs[0].in_channels + 1 if convs else 4)


def trim_vocabulary(wb, row):
    """To the tokens of the example inputs, and of those that the cell trains on."""
    inputs = row.inputs(9)
    ids = [each.flatten() for name, each in inputs.items() if "input_ids" in name] if isinstance(inputs, dict) else []
    return wb.trim_vocabulary(ids=torch.cat([torch.tensor([0]), *ids]))


def resize_to_slimmed(wb, row):
    other = Workbench(row.model(), row.inputs())
    other.slim(amount=0.25, scores="magnitude")
    return wb.resize_to(other.model.state_dict())


def first_layers(wb, row):
    """The first conv or embedding that the example reaches, and an activation."""
    model, called = row.model(), []
    for path, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Embedding):
            module.register_forward_pre_hook(lambda module, args, path=path: called.append(path))
    zoo.call(model, row.inputs())
    return wb.assemble([called[0], "+GELU"], seed=0)


def freeze_rows(wb, row):
    return wb.freeze_rows(a_layer(wb), [0, -1])


def group(wb, row):
    wb.unfreeze(a_block(wb))
    return wb.group(a_block(wb), name="picked", lr=0.003)


def pruned(wb, row):
    wb.prune(amount=0.5)
    with suppress(WorkbenchError):  # the masks are damage enough
        wb.remove(a_block(wb))


def distill(wb, row):
    """The rows' inputs are noise, so only the same batch can show in a few steps that the model learns."""
    return wb.distill([row.inputs()] * 2, steps=5, hidden=0.1)


def _prune(**options):
    return Column("prune", lambda wb, row: wb.prune(**options), calibrate, half_is_zero)


COLUMNS = {
    "freeze": Column("freeze", lambda wb, row: wb.freeze(a_block(wb)), keeps_output=True),
    "unfreeze": Column("unfreeze", lambda wb, row: wb.unfreeze(), lambda wb, row: wb.freeze(), keeps_output=True),
    "freeze_rows": Column("freeze_rows", freeze_rows, lambda wb, row: wb.unfreeze(), keeps_output=True),
    "unfreeze_rows": Column(
        "unfreeze_rows", lambda wb, row: wb.unfreeze_rows(a_layer(wb), [0]), lambda wb, row: wb.freeze(a_block(wb))
    ),
    "set_rates": Column("set_rates", lambda wb, row: wb.set_rates(0.01, layer_decay=0.5), keeps_output=True),
    "scale_rates": Column("scale_rates", lambda wb, row: wb.scale_rates(0.02), group, keeps_output=True),
    "group": Column("group", lambda wb, row: wb.group(a_block(wb), name="picked", lr=0.003), keeps_output=True),
    "ungroup": Column("ungroup", lambda wb, row: wb.ungroup("picked"), group, keeps_output=True),
    "prune": _prune(amount=0.5, scope="global"),
    "prune, 2:4": _prune(pattern="2:4"),
    "prune, Wanda": _prune(amount=0.5, method="wanda"),
    "prune, SparseGPT 2:4": _prune(pattern="2:4", method="sparsegpt"),
    "quantize": Column("quantize", lambda wb, row: wb.quantize(), shows=on_grids),
    "quantize, GPTQ": Column("quantize", lambda wb, row: wb.quantize(bits=4), calibrate, on_grids),
    "release_grids": Column(
        "release_grids", lambda wb, row: wb.release_grids(), lambda wb, row: wb.quantize(), keeps_output=True
    ),
    "adopt_masks": Column("adopt_masks", lambda wb, row: wb.adopt_masks(), unmasked_zeros, half_is_zero, True),
    "release_masks": Column(
        "release_masks", lambda wb, row: wb.release_masks(), lambda wb, row: wb.prune(amount=0.5), keeps_output=True
    ),
    "replace, activation": Column("replace", lambda wb, row: wb.replace(None, "activation", to="Mish")),
    "replace, fresh_weights": Column(
        "replace",
        lambda wb, row: wb.replace(a_block(wb), "fresh_weights", seed=0),
        shows=lambda model, before: before.output_moved(model),
    ),
    "replace, a donor's block": Column(
        "replace",
        lambda wb, row: wb.replace(a_block(wb), row.model(2).get_submodule(a_block(wb))),
        shows=lambda model, before: before.output_moved(model),
    ),
    "replace_head": Column("replace_head", lambda wb, row: wb.replace_head(70, seed=0), shows=larger),
    "resize_embedding": Column("resize_embedding", lambda wb, row: wb.resize_embedding(70, seed=0), shows=larger),
    "trim_vocabulary": Column("trim_vocabulary", trim_vocabulary, shows=smaller),
    "set_input_channels": Column("set_input_channels", one_more_channel, shows=larger),
    "load": Column(
        "load",
        lambda wb, row: wb.load(row.model(2).state_dict(), strict=True),
        shows=lambda model, before: before.output_moved(model),
    ),
    "merge": Column(
        "merge",
        lambda wb, row: wb.merge([row.model(2), row.model(3)], method="ties", base=wb.model, weights=[[1, 2], 1]),
        shows=lambda model, before: before.output_moved(model),
    ),
    "insert": Column("insert", lambda wb, row: wb.insert(nn.Tanh(), after=a_layer(wb))),
    "duplicate": Column("duplicate", lambda wb, row: wb.duplicate(a_block(wb)), shows=larger),
    "remove": Column("remove", lambda wb, row: wb.remove(a_block(wb)), shows=smaller),
    "remove, repaired": Column("remove", lambda wb, row: wb.remove(a_block(wb), repair=True), calibrate, smaller),
    "assemble": Column("assemble", first_layers, shows=smaller),
    "factorize": Column("factorize", lambda wb, row: wb.factorize(a_block(wb), rank=2), shows=smaller),
    "add_lora": Column("add_lora", lambda wb, row: wb.add_lora(rank=2, seed=0), shows=larger, keeps_output=True),
    "load_adapter": Column(
        "load_adapter",
        lambda wb, row: wb.load_adapter(_folder().name),
        saved_adapter,
        lambda model, before: larger(model, before) and before.output_moved(model),
    ),
    "merge_lora": Column("merge_lora", lambda wb, row: wb.merge_lora(), trained_lora, smaller, True),
    "finalize": Column("finalize", lambda wb, row: wb.finalize(), pruned_with_lora, is_plain, True),
    "fold_norms": Column("fold_norms", lambda wb, row: wb.fold_norms(), shows=fewer_tensors, keeps_output=True),
    "reestimate_norms": Column("reestimate_norms", lambda wb, row: wb.reestimate_norms(), calibrate),
    "checkpoint_activations": Column(
        "checkpoint_activations", lambda wb, row: wb.checkpoint_activations(), keeps_output=True
    ),
    "keep_activations": Column(
        "keep_activations",
        lambda wb, row: wb.keep_activations(),
        lambda wb, row: wb.checkpoint_activations(),
        keeps_output=True,
    ),
    "slim": Column("slim", lambda wb, row: wb.slim(amount=0.25), shows=smaller),
    "slim, repaired": Column("slim", lambda wb, row: wb.slim(amount=0.5, repair=True), calibrate, smaller),
    "slim, experts": Column("slim", lambda wb, row: wb.slim(amount=0.5, only="experts"), calibrate, smaller),
    "resize_to": Column("resize_to", resize_to_slimmed, shows=smaller),
    "shrink": Column(
        "shrink",
        lambda wb, row: wb.shrink(keep_params=0.85, points=0),
        calibrate,
        lambda model, before: size(model) <= 0.85 * before.size,
    ),
    "distill": Column("distill", distill, pruned, lambda model, before: before.output_moved(model)),
    "save_pretrained, after LoRA and an uneven slim": Column(
        "slim", lambda wb, row: wb.slim(a_block(wb), 0.5), trained_lora, smaller, hands_off=True
    ),
}
