"""Finding a model's classifier."""

import re
from collections.abc import Callable, Sequence

from torch import nn

from workbench.model.structure import kinds
from workbench.model.structure.tree import Layer, Tree, is_within, unwrap

COUNT_NAMES = ("num_classes", "num_labels", "n_classes")
_HEAD_WORD = re.compile(
    r"(^|_)(heads?|fc|classif\w*|score|logits|outputs?|out|cls|linear|aux\w*|dist\w*)\d*($|_)", re.I
)
_EXTRA_HEAD_WORD = re.compile(r"aux|dist", re.I)
_TWIN_WORD = re.compile(r"aux|dist|classifier$", re.I)
_INSIDE_BACKBONE = re.compile(r"pooler\.|[._](attn|attention|mlp|ffn|se)\.|(^|\.)pre_|_projection$", re.I)
_BOX_WORD = re.compile(r"(^|[._])(b?box(es)?|loc|reg|regress\w+)($|[._\d])", re.I)
_PREDICTION_MLP = re.compile(r"MLPPredictionHead$|MLPHead$")
_CLASS_WORD = re.compile(r"(^|_)(class|classes|classif\w*|cls|conf|score)($|[_\d])", re.I)
_YOLO_HEAD = re.compile(r"Detect$|YOLO\w*(Head|Layer)$|Yolo\w*(Head|Layer)$")
_NOT_A_PREDICTION = re.compile(r"(^|\.)(rpn|backbone|\w*embeddings|box_head)\.|pos", re.I)


def output_width(module: nn.Module) -> int:
    return int(next(getattr(module, size) for size in ("out_features", "out_channels", "nf") if hasattr(module, size)))


def find_heads(tree: Tree, run_order: Sequence[str] = ()) -> list[Layer]:
    """The classifier, then its distillation and auxiliary twins, or a detector's class layers. Empty if none.

    `run_order` lists paths as they were called, for models that define their layers in another order.
    """
    if declared := declared_heads(tree):
        return declared
    if box_layers(tree):
        return _class_layers(tree)
    candidates = [layer for layer in tree.layers.values() if _could_classify(layer.module) and layer.parent]
    main = _last_layer(tree, candidates, run_order)
    return [main, *_twins(main, candidates)] if main else []


def is_evident(heads: list[Layer], tree: Tree) -> bool:
    """Whether no run is needed: the head is defined last, in the only part of the model that is named like one."""
    named = {layer.name for layer in tree.root.children if _HEAD_WORD.search(layer.name)}
    last = [layer for layer in tree.layers.values() if layer.tensors][-1:]
    return heads == last and not tree.root.tensors and named == {each.path.split(".")[0] for each in heads}


def likeliest_heads(outputs: list[Layer], tree: Tree) -> list[list[Layer]]:
    """Of the layers that make a model's outputs, those that nothing tells from the classifier, each with its twins."""
    counts = {vars(tree.root.module).get(name) for name in COUNT_NAMES if type(vars(tree.root.module).get(name)) is int}
    signs: list[Callable[[Layer], object]] = [
        lambda layer: not _EXTRA_HEAD_WORD.search(layer.path.removeprefix("distil")),
        lambda layer: any(_CLASS_WORD.search(part) or "logit" in part for part in layer.path.split(".")),
        lambda layer: output_width(layer.module) in counts,
        lambda layer: output_width(layer.module) > 1,  # a value or a regression beside the classes
        lambda layer: any(map(_HEAD_WORD.search, layer.path.split("."))),
    ]
    for sign in signs:
        outputs = list(filter(sign, outputs)) or outputs
    candidates = [layer for layer in tree.layers.values() if _could_classify(layer.module) and layer.parent]
    return [[layer, *_twins(layer, candidates)] for layer in outputs]


def box_layers(tree: Tree) -> list[Layer]:
    """The linear and conv layers that regress a detector's boxes. Empty unless other layers score its classes."""
    found = [layer for layer in _predictors(tree) if is_named_for_boxes(layer.path)]
    if not any(output_width(layer.module) % 4 == 0 for layer in found) or not (classes := _class_layers(tree)):
        return []
    return [layer for layer in found if layer not in classes]


def is_named_for_boxes(path: str) -> bool:
    return bool(_BOX_WORD.search(path))


def is_in_detector_head(layer: Layer) -> bool:
    """Such a head is a small MLP too, but not one of those in the blocks, which the config sizes."""
    classes = (type(each.module).__name__ for each in layer.ancestors())
    return is_named_for_boxes(layer.path) or any(map(_PREDICTION_MLP.search, classes))


def looks_like_detector(tree: Tree) -> bool:
    """It regresses boxes beside its classes, or it is of the YOLO kind, where one layer gives both."""
    names = (type(layer.module).__name__ for layer in tree.layers.values() if any(map(_is_conv, layer.walk())))
    anchored = any(
        "anchor" in name.rpartition(".")[2] and slot.tensor.shape[-1:] == (2,) for name, slot in tree.tensors.items()
    )
    return bool(box_layers(tree)) or anchored or any(map(_YOLO_HEAD.search, names))


def _is_conv(layer: Layer) -> bool:
    return kinds.is_conv(layer.module)


def _predictors(tree: Tree) -> list[Layer]:
    layers = tree.layers.values()
    return [each for each in layers if kinds.is_quantizable(each.module) and not _NOT_A_PREDICTION.search(each.path)]


def _class_layers(tree: Tree) -> list[Layer]:
    """The last layer of each branch that is named for classes, or of each member of a list there."""
    found = []
    for layer in _predictors(tree):
        chain = [layer, *layer.ancestors()]
        if any(_CLASS_WORD.search(each.name) for each in chain):
            listed = (each for each in chain if each.parent and isinstance(each.parent.module, nn.ModuleList))
            named = next(each for each in chain if _CLASS_WORD.search(each.name))
            branch = next((each for each in listed if is_within(each.path, named.path)), named)
            if [each for each in branch.walk() if kinds.is_quantizable(each.module)][-1] is layer:
                found.append(layer)
    return found


def _could_classify(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return module.groups == 1 and all(size == 1 for size in module.kernel_size)
    return kinds.is_linear(module)


def declared_heads(tree: Tree) -> list[Layer]:
    """What the model says of itself, through the methods that timm and transformers define."""
    for method in ("get_classifier", "get_output_embeddings"):
        try:
            found = getattr(tree.root.module, method)()
        except (AttributeError, NotImplementedError, IndexError, TypeError):  # absent, or written for another head
            continue
        heads = []
        for module in found if isinstance(found, tuple | list) else [found]:
            if isinstance(module, nn.Module) and id(unwrap(module)) in tree.places:
                layer = tree.layers[tree.places[id(unwrap(module))][0]]
                inside = [each for each in layer.walk() if _could_classify(each.module)]
                heads += inside[-1:] or ([layer] if isinstance(layer.module, nn.Identity) else [])
        if heads:
            return heads
    return []


def _last_layer(tree: Tree, candidates: list[Layer], run_order: Sequence[str]) -> Layer | None:
    weighted = [
        layer
        for layer in tree.layers.values()
        if (kinds.is_quantizable(layer.module) or any(map(kinds.is_weight_matrix, layer.tensors)))
        and not _EXTRA_HEAD_WORD.search(layer.path.removeprefix("distil"))
    ] or candidates
    last: Layer | None
    position = {path: index for index, path in enumerate(run_order)}
    if ran := [layer for layer in weighted if layer.path in position]:
        last = max(ran, key=lambda layer: position[layer.path])
        return last if last in candidates and not _in_backbone(last) else None
    if weighted and weighted[-1] in candidates and not _in_backbone(weighted[-1]):
        last = weighted[-1]
        if _HEAD_WORD.search(last.path.split(".")[0]):
            return last
    else:
        last = None
    named = [layer for layer in candidates if re.search("head|classif", layer.path.split(".")[0], re.I)]
    return named[-1] if named and not _in_backbone(named[-1]) else last


def _in_backbone(layer: Layer) -> bool:
    """Whether it belongs to a pooler, an attention layer or a repeated block, and so is no classifier."""
    if re.search("head|classif", layer.path.split(".")[0], re.I):
        return False
    if _INSIDE_BACKBONE.search(layer.path):
        return True
    block = layer.parent
    while block is not None and block.parent is not None:
        repeated = block.key.isdigit() and sum(type(s.module) is type(block.module) for s in block.parent.children) > 1
        if repeated and not isinstance(block.module, nn.Sequential):
            return True
        block = block.parent
    return False


def _twins(main: Layer, candidates: list[Layer]) -> list[Layer]:
    """The last layer of each other branch that is named like a head and gives as many classes."""
    last_in_branch: dict[str, Layer] = {}
    for layer in candidates:
        parts = layer.path.split(".")
        for depth, part in enumerate(parts):
            branch = ".".join(parts[: depth + 1])
            named = _TWIN_WORD.search(part) and not part.startswith(("pre_", "distilbert"))
            if named and not is_within(main.path, branch):
                last_in_branch[branch] = layer
                break
    return [layer for layer in last_in_branch.values() if output_width(layer.module) == output_width(main.module)]
