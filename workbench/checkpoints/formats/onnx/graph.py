"""Which node makes, and which nodes take, each value of an ONNX graph and of the graphs within it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any


def attribute(node: Any, name: str, default: int = 0) -> int:
    return next((int(each.i) for each in node.attribute if each.name == name), default)


def input_of(node: Any, index: int) -> str:
    """Empty for an optional input that is left out."""
    return str(node.input[index]) if index < len(node.input) else ""


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for each in node.attribute:
            for inner in (*[each.g] * each.HasField("g"), *each.graphs):
                yield from _graphs(inner)


class Graph:
    def __init__(self, model: Any) -> None:
        graphs = list(_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node if node.output]
        self.initializers = [(tensor.name, tensor) for graph in graphs for tensor in graph.initializer]
        self.sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
        self.constants = [
            (node.output[0], each.t)
            for node in self.nodes
            for each in node.attribute
            if node.op_type == "Constant" and each.HasField("t")
        ]
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        self._uses: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for node in self.nodes:
            for index, name in enumerate(node.input):
                self._uses[name].append((node, index))

    def uses(self, name: str) -> list[tuple[Any, int]]:
        """Each node that takes it, and as which input."""
        return self._uses.get(name, [])

    def after(self, node: Any, most: int = 6) -> Iterator[tuple[Any, int]]:
        """The nodes that its output passes through, for as long as there is only one way."""
        for _ in range(most):
            if len(uses := self.uses(node.output[0])) != 1:
                return
            yield uses[0]
            node = uses[0][0]
