"""Layer by layer: how far each source moved from the base, and where they disagree."""

import math
from collections.abc import Hashable, Iterator

from workbench.base.errors import quoted
from workbench.base.formatting import percent
from workbench.model.structure.tree import is_within
from workbench.surgery.merging.disagreement import Changes, Disagreement, disagreement
from workbench.surgery.merging.edit import Merge
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.measured import drawn_fingerprint
from workbench.widgets.panel import action
from workbench.widgets.panels.merge.form import ITSELF, MergeForm, letter

_COMPARE = "Compare the sources"


class LayersView(MergeForm):
    _compared: tuple[object, Disagreement] | None = None

    def _compared_state(self) -> object:
        """Unlike a score, these figures hold through a merge, unless the model is one of the things compared."""
        names = [*self.sources, self._base_name]
        model: Hashable = drawn_fingerprint(self.outline) if ITSELF in names else tuple(self.outline.tree.tensors)
        return names, model, self._file_stamps()

    def _draw_layers(self) -> Iterator[Block | None]:
        yield blocks.row(blocks.button(_COMPARE, "compare", primary=True), self._merge_button(primary=False))
        yield self._legend(range(len(self.sources)))
        if self._compared is None:
            yield blocks.text("Shows how far each source moved from the base, and where they disagree.", "muted")
            return
        state, found = self._compared
        if not (is_current := state == self._compared_state()):
            yield blocks.text(f"Out of date: a source or the base has changed since. Click “{_COMPARE}”.", "warning")
        if found.left_out:
            yield blocks.text(f"Not all of them have {quoted(found.left_out)}. Pick the rest to merge it.", "warning")
        rows = _rows(found)
        moved = [each.moved for each in rows.values()]
        most = max((x for row in moved for x in row if math.isfinite(x)), default=0) or 1
        columns = [letter(number) for number in range(len(moved[0]))]
        shades = [[min(x / most, 1) ** 0.5 for x in row] for row in moved]
        texts = [[percent(x, None) if math.isfinite(x) else "from 0" for x in row] for row in moved]
        label = "Each source's distance from the base, over the base's norm."
        if len(columns) > 1:
            columns += ["cosine", "cancels"]
            label += " Then the mean cosine of their changes, and the share that cancels when they are added."
            for each, row_shades, row_texts in zip(rows.values(), shades, texts, strict=True):
                is_known = not math.isnan(each.cosine)
                row_shades += [(1 - each.cosine) / 2 if is_known else 0, each.cancelled]
                row_texts += [f"{each.cosine:.2f}".replace("-", "−") if is_known else "–", percent(each.cancelled)]
        roots = self.live.screen.selected_roots
        picked = [(row, 0) for row, name in enumerate(rows) if name and any(is_within(name, root) for root in roots)]
        yield blocks.heat_map(
            [name or "all layers" for name in rows],
            columns,
            shades,
            texts,
            label=label + " A click picks the layer." * is_current,
            chosen=picked,
            action="pick_row" if is_current else None,
        )

    @action
    def compare(self) -> None:
        self._compared = None
        self._open()
        edit = Merge(list(map(self._source, self.sources)), base=self._source(self._base_name))
        self._compared = self._compared_state(), disagreement(self.live.editor.context, edit)

    @action
    def pick_row(self, row: int, column: int) -> None:
        if self._compared is not None and self._compared[0] == self._compared_state():
            name = list(_rows(self._compared[1]))[row]
            self.wb.selection = [name] if name else None


def _rows(found: Disagreement) -> dict[str, Changes]:
    """The total, and then the layers, which are joined into their parents until they fit."""
    for depth in range(max(name.count(".") for name in found.layers) + 1, 0, -1):
        groups: dict[str, list[Changes]] = {}
        for name, changes in found.layers.items():
            groups.setdefault(".".join(name.split(".")[:depth]), []).append(changes)
        if len(groups) < MOST_ROWS:
            break
    return {name: Changes.total(parts) for name, parts in {"": list(found.layers.values()), **groups}.items()}
