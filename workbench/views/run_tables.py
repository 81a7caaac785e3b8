"""pandas tables of a run: its calls, and where its time and memory go."""

from collections import Counter

import pandas as pd

from workbench.analysis.measure.flow import FlowCall
from workbench.analysis.measure.profile import Profile, by_layer
from workbench.model.structure.selection import Selection


def flow_table(flow: FlowCall, selection: Selection) -> pd.DataFrame:
    rows = {
        call.name: [
            call.kind,
            call.type,
            call.key.path,
            [source.name for source in call.sources],
            call.shape,
            call.multiply_adds,
            call.activation_bytes,
        ]
        for call in flow.walk()
        if call.parent and not call.children and call.key.path in selection._members
    }
    columns = ["kind", "type", "layer", "inputs", "output_shape", "macs", "activation_bytes"]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="call"), columns)


def profile_table(profile: Profile, selection: Selection) -> pd.DataFrame:
    tree, calls = selection._tree, list(profile.flow.walk())
    seconds = by_layer(tree, profile.seconds)
    activations = by_layer(tree, {call: 0 if call.children else call.activation_bytes for call in calls})
    own = dict.fromkeys(seconds, 0.0)
    counts, outputs = Counter[str](), Counter[str]()
    for call in calls:
        own[call.key.path] += profile.seconds[call]
        counts[call.key.path] += call.kind == "layer"
        outputs[call.key.path] += call.output_bytes if call.kind in ("layer", "output") else 0
    paths = [path for path in seconds if path in selection._members]
    rows = [
        [type(tree.layers[p].module).__name__, counts[p], seconds[p], own[p], int(activations[p]), outputs[p]]
        for p in paths
    ]
    columns = ["type", "calls", "seconds", "own_seconds", "activation_bytes", "output_bytes"]
    return pd.DataFrame(rows, pd.Index(paths, name="layer"), columns)
