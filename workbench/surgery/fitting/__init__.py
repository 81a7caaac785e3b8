"""Least-squares fits of one layer to its wanted output. Tensor names end in their axes: groups, outputs, inputs."""
