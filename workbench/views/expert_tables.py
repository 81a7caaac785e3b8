"""A pandas table of how a model uses its experts."""

import pandas as pd

from workbench.analysis.experts.ranking import ExpertRanking


def usage_table(ranking: ExpertRanking) -> pd.DataFrame:
    rows = [
        (mixture.name, expert, share, score)
        for mixture, usage in ranking.usage.items()
        for expert, (share, score) in enumerate(zip(usage.shares, ranking.scores[mixture], strict=True))
    ]
    table = pd.DataFrame(rows, columns=["layer", "expert", "share", "score"]).set_index(["layer", "expert"])
    table.attrs["note"] = ranking.note
    return table
