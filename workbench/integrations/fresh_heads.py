"""What depends on the number of classes, found by having the model's library build it at two counts."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.base.errors import WorkbenchError, describe_error
from workbench.integrations.configs.building import Architecture, build, changed_config
from workbench.integrations.configs.fields import config_of, configured, fields, is_transformers
from workbench.model.structure import kinds
from workbench.model.structure.heads import output_width
from workbench.model.structure.size_attributes import is_size
from workbench.model.structure.tree import Layer, Tree, class_names

ShapeSet = Collection[tuple[int, ...]]
# Takes the number of classes, and the shapes of the parameters that need values. With None it is all on meta.
BuildWithClasses = Callable[[int, ShapeSet | None], nn.Module]

_MAX_ELEMENTS = 1 << 32
_DETECTION = "torchvision.models.detection"
# Each detector's parts that know the classes. A Mask R-CNN has both of its row's.
_DETECTORS = {
    f"{_DETECTION}.generalized_rcnn.GeneralizedRCNN": ("roi_heads.box_predictor", "roi_heads.mask_predictor"),
    f"{_DETECTION}.retinanet.RetinaNet": ("head.classification_head",),
    f"{_DETECTION}.fcos.FCOS": ("head.classification_head",),
    f"{_DETECTION}.ssd.SSD": ("head.classification_head",),
}


@dataclass(frozen=True)
class ClassDependent:
    """The tensors and attributes under `owner` that depend on the number of classes, by their library's names."""

    owner: Layer
    builder: BuildWithClasses
    fields: tuple[str, ...]  # of the owner's config, which hold the number
    tensors: tuple[str, ...]
    attributes: tuple[tuple[str, str], ...]

    @property
    def counts_tokens(self) -> bool:
        return any("vocab" in name for name in self.fields)

    def fresh(self, num_classes: int) -> Architecture:
        """The owner as its library builds it and initializes it. Only these tensors are sure to have values."""
        try:
            outline = Architecture(self.builder(num_classes, None))
            slots = [outline.tensors[name] for name in self.tensors]
            if max(slot.tensor.numel() for slot in slots) > _MAX_ELEMENTS:
                raise ValueError(f"a tensor would have over {_MAX_ELEMENTS:,} values")
            shapes = {tuple(each.shape) for slot in slots for each in slot.module.parameters(recurse=False)}
            return Architecture(self.builder(num_classes, shapes))
        except Exception as error:
            name = type(self.owner.module).__name__
            raise WorkbenchError(
                f"A {name} cannot be built with {num_classes:,} classes ({describe_error(error)})."
            ) from error


def library_models(tree: Tree) -> list[Layer]:
    """The models of transformers and the detectors of torchvision that the tree holds."""
    found = [layer for layer in configured(tree) if is_transformers(config_of(layer.module))]
    return found + [layer for layer in tree.layers.values() if _detector_parts(layer)]


def class_dependent(model: Layer, heads: list[Layer]) -> list[ClassDependent]:
    """For one of `library_models`. Empty if it has no classes, or cannot be built from its config.

    `heads` are the layers that look like its classifier. They only suggest which fields to try.
    """
    if parts := _detector_parts(model):
        return [_compare(part, _torchvision_builder(part), (), 2) for part in parts]
    config = config_of(model.module)
    sizes = {name: value for name, value in fields(config).items() if type(value) is int}
    widths = {output_width(head.module) for head in heads if kinds.is_quantizable(head.module)}
    tries: list[tuple[tuple[str, ...], int]] = [(("num_labels",), 2)]
    tries += [((name,), 2) for name in sizes if name.endswith(("num_classes", "num_labels"))]
    for width in widths:
        tries.append((tuple(name for name, size in sizes.items() if "vocab_size" in name and size == width), width))
    for names, count in tries:
        if not names:
            continue
        try:
            found = _compare(model, _config_builder(model.module, names), names, count)
        except Exception:  # a subclass with arguments of its own, or a count that the config rejects
            continue
        if found.tensors and (not found.counts_tokens or _sizes_a_head(found, heads)):
            return [found]
    return []


def is_stock_layer(model: Layer, layer: Layer) -> bool:
    """Whether transformers itself builds this layer of one of its own models, and in this shape."""
    if not type(model.module).__module__.startswith("transformers."):
        return False
    ours = Architecture(model.module)
    try:
        built = Architecture(build(model.module, changed_config(model.module, {})))
    except Exception:  # then it says nothing of the layer
        return False
    names = [name for name, slot in ours.tensors.items() if slot.module is layer.module and slot.is_parameter]
    return bool(names) and all(built.shapes.get(name) == ours.shapes[name] for name in names)


def _sizes_a_head(found: ClassDependent, heads: list[Layer]) -> bool:
    layers = Architecture(found.owner.module).layers
    sized = (layers.get(name.rpartition(".")[0]) for name in found.tensors if name.endswith(".weight"))
    inside = {id(each.module) for layer in sized if layer for each in layer.walk()}
    return any(id(each.module) in inside for head in heads for each in head.walk())


def _compare(owner: Layer, builder: BuildWithClasses, names: tuple[str, ...], count: int) -> ClassDependent:
    fewer, more = (Architecture(builder(each, None)) for each in (count, count + 1))
    tensors = [name for name, slot in fewer.tensors.items() if slot.tensor.shape != more.tensors[name].tensor.shape]
    attributes = [
        (path, name)
        for path, layer in fewer.layers.items()
        for name, value in vars(layer.module).items()
        if is_size(value) and vars(more.layers[path].module).get(name) != value
    ]
    return ClassDependent(owner, builder, names, tuple(tensors), tuple(attributes))


def _config_builder(model: nn.Module, names: tuple[str, ...]) -> BuildWithClasses:
    def builder(count: int, shapes: ShapeSet | None) -> nn.Module:
        config = changed_config(model, dict.fromkeys(names, count))
        return build(model, config, buffers=shapes is not None, shapes=shapes or ())

    return builder


def _detector_parts(layer: Layer) -> list[Layer]:
    names = class_names(type(layer.module))  # type: ignore[arg-type]
    if not (paths := next((paths for name, paths in _DETECTORS.items() if name in names), ())):
        return []
    return [each for each in layer.walk() if each.path.removeprefix(layer.path).lstrip(".") in paths]


def _torchvision_builder(part: Layer) -> BuildWithClasses:
    """torchvision has no configs, so the constructor's other arguments are read off the part."""
    known = (base for base in type(part.module).__mro__ if base.__module__.startswith(_DETECTION))
    kind: Any = next(known, type(part.module))
    try:
        before, after = _arguments(kind.__name__ if kind.__module__.startswith(_DETECTION) else "", part.module)
    except (AttributeError, LookupError) as error:
        raise WorkbenchError(
            f"Cannot tell how '{part.path}', a {type(part.module).__name__}, depends on the number of classes: it is "
            "not as torchvision builds it. Use replace() with a new one."
        ) from error

    def builder(count: int, shapes: ShapeSet | None) -> nn.Module:
        with torch.device("meta" if shapes is None else "cpu"):
            built: nn.Module = kind(*before, count, *after)
        return built

    return builder


def _arguments(name: str, part: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Those that come before the number of classes, and those after it."""
    if name == "FastRCNNPredictor":
        return (_last(part.cls_score).in_features,), ()
    if name == "MaskRCNNPredictor":
        return (1, _last(part.mask_fcn_logits).in_channels), ()
    if name in ("RetinaNetClassificationHead", "FCOSClassificationHead"):
        layout = (_last(part.cls_logits).in_channels, part.num_anchors)
        return layout, (1, 0.01, lambda width: nn.Identity()) if name.startswith("FCOS") else ()
    if name in ("SSDClassificationHead", "SSDLiteClassificationHead"):
        convs = [_last(each) for each in part.module_list]
        layout = ([conv.in_channels for conv in convs], [conv.out_channels // part.num_columns for conv in convs])
        return layout, (nn.BatchNorm2d,) if "Lite" in name else ()
    raise LookupError(name)


def _last(module: nn.Module) -> Any:
    return [each for each in module.modules() if kinds.is_quantizable(each)][-1]
