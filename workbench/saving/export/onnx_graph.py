"""Adding nodes and constants to an ONNX graph."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own operators


class Builder:
    """Nodes are appended, and `finish` puts them in order. Equal requests get the same value."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._made: dict[Hashable, ir.Value] = {}

    def op(
        self, kind: str, *inputs: ir.Value | None, domain: str = "", name: str | None = None, **settings: Any
    ) -> ir.Value:
        if (key := (kind, inputs, repr(settings))) not in self._made:
            node = ir.node(kind, inputs, settings, domain=domain, name=name)
            self.model.graph.append(node)
            self.model.opset_imports.setdefault(domain, 1)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def stored(self, name: str, values: np.ndarray) -> ir.Value:
        if name not in self._made:
            tensor = ir.tensor(values.copy(order="C"), name=name)
            self._made[name] = ir.Value(
                name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(values.shape), const_value=tensor
            )
            self.model.graph.register_initializer(self._made[name])
        return self._made[name]

    def constant(self, values: float | list[int], dtype: type[np.generic] = np.int64) -> ir.Value:
        return self.stored(f"{dtype.__name__}:{values}", np.array(values, dtype))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Its users get `new`. As an output of the graph, it keeps its name."""
        new.type, new.shape = old.type, old.shape
        for user, index in list(old.uses()):
            user.replace_input_with(index, new)
        self.replace_output(old, new)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        for index, output in enumerate(self.model.graph.outputs):
            if output is old:
                self.model.graph.outputs[index] = final = self.op("Identity", new)
                name, old.name = old.name, f"{old.name}_before"
                final.name, final.type, final.shape = name, old.type, old.shape

    def finish(self) -> None:
        from onnx_ir.passes import common

        self.model.graph.sort()
        for each in (common.RemoveUnusedNodesPass, common.RemoveUnusedOpsetsPass, common.NameFixPass):
            each()(self.model)
