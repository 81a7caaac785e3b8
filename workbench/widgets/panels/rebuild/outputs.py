"""The tools that inspect activations and feature maps."""

from collections.abc import Iterator

import traitlets

from workbench.analysis.measure.activations import measure_activations
from workbench.analysis.measure.feature_maps import FeatureMaps
from workbench.base.formatting import counted, percent
from workbench.model.structure import kinds
from workbench.surgery import python_code
from workbench.surgery.assembling.stages import stage_paths, tapped_layer
from workbench.views.outline import shape_text
from workbench.widgets import blocks
from workbench.widgets.blocks import MOST_ROWS, Block
from workbench.widgets.needs import needs
from workbench.widgets.panels.rebuild.tools import Tools


class OutputTools(Tools):
    """`output_of` is the layer whose histogram is shown."""

    output_of = traitlets.Unicode("").tag(sync=True)
    as_dict = traitlets.Bool(False).tag(sync=True)

    _picked_before: tuple[str, ...] = ()

    def _draw_activations(self) -> Iterator[Block]:
        context, modules, roots = self.outline.context, self.selection.modules, tuple(self.selection.roots)
        yield self.heading("output on the example inputs")
        if missing := needs(self, "Showing activations", inputs=True):
            yield missing
            return
        # What is picked, and the activation functions within it, which is where channels die.
        within = [path for path, module in modules.items() if path in roots or kinds.is_activation(module)]
        paths = within[:MOST_ROWS] or [self.outline.tree.tensors[roots[0]].path]
        found = self._remembered("activations", tuple(paths), lambda: measure_activations(context, paths))
        if self.output_of not in found or self._picked_before not in ((), roots):
            self.output_of = next(iter(found))
        self._picked_before, shown = roots, found[self.output_of]
        if len(found) > 1:
            yield blocks.choice("output_of", "Output of", {path: path or "the model" for path in found})
        dead = f"{len(shown.dead):,} of {shown.channels:,}"
        yield blocks.facts({"shape": shape_text(shown.shape), "zero": percent(shown.zeros), "dead channels": dead})
        about = f"Values that are not zero. Of all, the mean is {shown.mean:.3g} and the deviation {shown.std:.3g}."
        # A transformer has a few huge values, beside which the rest fall into a bar or two.
        is_spike = sum(sorted(shown.counts)[-4:]) > 0.9 * sum(shown.counts)
        about += " Heights are on a log scale." * is_spike
        yield blocks.histogram(shown.counts, shown.edges[0], shown.edges[-1], label=about, log=is_spike)
        if shown.not_finite:
            yield blocks.text(f"{counted(shown.not_finite, 'value is', 'values are')} NaN or infinite.", "warning")
        if shown.dead:
            listed = ", ".join(map(str, shown.dead[:24])) + " …" * (len(shown.dead) > 24)
            yield blocks.text(f"Zero on all of the example: {listed}. Other inputs may wake them.", "muted")
        if len(found) > 1:
            texts = [f"{percent(each.zeros)}, {len(each.dead):,} dead" for each in found.values()]
            names = [path or "the model" for path in found]
            yield blocks.bars(names, [each.zeros for each in found.values()], texts=texts, label="Zeros")

    def _draw_features(self) -> Iterator[Block]:
        context, tree, trace = self.outline.context, self.outline.tree, self.outline.trace
        is_whole = self.selection.roots == [""]
        yield self.heading("its stages" if is_whole else "tap these outputs")
        if missing := needs(self, "Finding the stages" if is_whole else "Showing their shapes", inputs=True):
            yield missing
            if is_whole:
                return
        paths = stage_paths(context) if is_whole else self._picked_layers("tap its output")
        if trace is not None:
            maps, rows = FeatureMaps(tree, trace), []
            for path in paths[:MOST_ROWS]:
                tapped = tapped_layer(tree.layers[path], trace.run_order).path
                shape = trace.output_shapes.get(tapped, ())
                axis = maps.channel_axis(tapped, shape)
                channels, stride = "–" if axis is None else shape[axis], maps.stride(tapped, shape) or "–"
                rows.append([path, shape_text(trace.output_shapes.get(tapped)), channels, stride])
            yield blocks.table(["Layer", "Output", "Channels", "Stride"], rows, label=counted(len(paths), "output"))
        yield blocks.checkbox("as_dict", "Return a dict, by path")
        yield blocks.text("This makes a new model, so run it in a cell:", "muted")
        options = {"as_dict": True} if self.as_dict else {}
        yield blocks.code(python_code.call("features = wb.features", [] if is_whole else [paths], options))
