"""The explorer's tabs for a checkpoint's extras and its files."""

from collections.abc import Iterator

from workbench.checkpoints.extras import LONGEST_SHOWN, Line, whole_text
from workbench.checkpoints.placeholder import preview
from workbench.checkpoints.reader import CheckpointReader
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block


def extra_block(line: Line) -> Block:
    text = f"{line.key}: {line.text}" if line.key else line.text
    if line.whole:
        return blocks.details(text, blocks.code(line.whole))
    return blocks.details(text, *map(extra_block, line.inside)) if line.inside else blocks.text(text)


def _cell(text: str, most: int) -> Block | str:
    return text if len(text) <= 200 else blocks.details(f"{text[:79]}…", blocks.code(whole_text(text, most)))


def _as_text(value: object) -> str:
    """A GGUF file lists its whole vocabulary."""
    if isinstance(value, list) and len(value) > MOST_ROWS:
        return f"{len(value):,} items: {preview(value, 2000)}"
    return str(value)


def file_blocks(checkpoint: CheckpointReader) -> Iterator[Block]:
    yield blocks.text(f"Format: {checkpoint.format}")
    if checkpoint.files:
        yield blocks.table(["Path"], [[str(path)] for path in checkpoint.files[:MOST_ROWS]], label="Files")
    entries = list(checkpoint.metadata.items())[:MOST_ROWS]
    if metadata := [
        [str(key)[:200], _cell(_as_text(value), 10 * LONGEST_SHOWN // len(entries))] for key, value in entries
    ]:
        yield blocks.table(["Key", "Value"], metadata, label="Metadata", left=2)
    if shared := [[", ".join(group[:10]) + " …" * (len(group) > 10)] for group in checkpoint.shared]:
        yield blocks.table(["Names"], shared[:MOST_ROWS], label="Shared storage")
