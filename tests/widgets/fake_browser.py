"""Plays the browser's side of a panel: it reads the blocks that Python draws, and sends the messages of a click."""

import json


class Shown:
    def __init__(self, panel):
        self.panel = panel
        panel._received(panel, {"type": "shown"}, [])
        assert self.error is None, self.error

    def blocks(self, kind):
        """The visible blocks of one type, as they are at the sliders' present positions."""
        drawn = self._resolved(json.loads(self.panel._drawing)["blocks"])
        return [block for block in _within(drawn) if block["type"] == kind]

    @property
    def text(self):
        return "\n".join(block["text"] for block in self.blocks("text"))

    @property
    def facts(self):
        return dict(item for block in self.blocks("facts") for item in block["items"])

    @property
    def message(self):
        return self.panel._message.get("text")

    @property
    def error(self):
        return self.message if self.panel._message.get("tone") == "error" else None

    def click(self, label):
        button = next(block for block in self.blocks("button") if block["label"] == label)
        assert not button["disabled"]
        self.act(*button["action"])

    def act(self, *action, revision=None, **on_screen):
        """`on_screen` has other fields of a `Click`, such as its `pick` and `form`."""
        revision = json.loads(self.panel._drawing)["revision"] if revision is None else revision
        message = {"type": "action", "action": list(action), "revision": revision, **on_screen}
        self.panel._received(self.panel, message, [])

    def _resolved(self, value):
        if isinstance(value, list):
            return [self._resolved(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "follows" not in value:
            return {key: self._resolved(item) for key, item in value.items()}
        distances = [abs(at - getattr(self.panel, value["follows"])) for at in value["positions"]]
        return self._resolved(value["values"][distances.index(min(distances))])


def _within(value):
    if isinstance(value, dict) and not value.get("hidden"):
        if "type" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _within(item)
