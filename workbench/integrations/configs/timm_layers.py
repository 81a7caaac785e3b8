"""What timm's `pretrained_cfg` says of a model. It describes the published weights, so edits leave it as it is."""

from collections.abc import Mapping

from workbench.model.structure.tree import Layer, Tree


def declared_layers(tree: Tree, role: str) -> list[Layer]:
    """The layers that it gives as "first_conv" or "classifier"."""
    config = getattr(tree.root.module, "pretrained_cfg", None)
    paths = (config.get(role) if isinstance(config, Mapping) else None) or ()
    return [tree.layers[path] for path in ([paths] if isinstance(paths, str) else paths) if path in tree.layers]
