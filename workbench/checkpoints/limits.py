"""How large and how deep a checkpoint's description of itself may be. Tensor data has no limit."""

JSON_BYTES = 100_000_000  # the safetensors format's own limit
PICKLE_BYTES = 500_000_000  # larger, because NumPy arrays lie inside the pickle
PICKLE_STEPS = 10_000_000
NESTING = 100
ENTRIES = 2_000_000
DIMENSIONS = 64
REPEATED_ELEMENTS = 2**28  # of an expanded tensor, which is larger than the data that backs it
SPARSE_GROWTH = 100  # a larger sparse tensor is made dense only if that is at most this many times its values


class Damaged(Exception):
    """What is wrong with a file. The caller, which knows the file's name, turns it into a WorkbenchError."""


class OverLimit(Damaged):
    def __init__(self, what: str, limit: int, unit: str) -> None:
        super().__init__(f"{what} is past the limit of {limit:,} {unit}")
