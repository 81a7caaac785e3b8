"""The review snippets of Pang and Lee (2005) that are in neither SST-2's training set nor its development set.

SST was made from these snippets, but split and tokenized them, so they are matched by their runs of three words.
"""

import re
from collections import Counter, defaultdict

SHORTEST = 4  # words
OVERLAP = 0.5  # of the shorter text's runs


def unseen_reviews(folder, seen):
    """Rows of text and label, written like those of SST-2."""
    holders = defaultdict(list)
    for runs in map(_runs, seen):
        for run in runs:
            holders[run].append(runs)

    def is_new(text):
        runs = _runs(text)
        shared = Counter(other for run in runs for other in holders.get(run, ()))
        return all(count < OVERLAP * min(len(runs), len(other)) for other, count in shared.items())

    return [
        (text, label)
        for label, suffix in enumerate(("neg", "pos"))
        for text in map(_like_sst, (folder / f"rt-polarity.{suffix}").read_text("utf-8").splitlines())
        if len(_words(text)) >= SHORTEST and is_new(text)
    ]


def _like_sst(text):
    spaced = re.sub(r"n't|'(s|ve|re|d|ll)\b", r" \g<0>", re.sub(r"[^a-z0-9,!?'`]", " ", text))
    return " ".join(spaced.split())


def _words(text):
    return re.findall(r"[a-z0-9]+", text)


def _runs(text):
    words = _words(text)
    return frozenset(tuple(words[start : start + 3]) for start in range(max(1, len(words) - 2)))
