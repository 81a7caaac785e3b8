from types import SimpleNamespace

import pytest
from torch import nn

from tests.tiny_tokenizers import GREEK, LATIN, model_for, tiny_tokenizer
from tests.widgets.fake_browser import Shown
from workbench import Workbench
from workbench.widgets import needs
from workbench.widgets.panels import vocabulary


@pytest.fixture
def variables(monkeypatch):
    shell = SimpleNamespace(user_ns={"In": ["a cell"] * 99}, user_ns_hidden={"In": None})
    monkeypatch.setattr(needs, "get_ipython", lambda: shell)
    return shell.user_ns


def test_it_says_what_is_missing(variables):
    assert "no embedding to trim" in Shown(vocabulary.VocabularyPanel(Workbench(nn.Linear(2, 2)))).text
    assert "needs the model's tokenizer" in Shown(vocabulary.VocabularyPanel(Workbench(nn.Embedding(2, 2)))).text


def test_a_dry_run_shows_what_apply_does_and_a_second_trim_takes_the_new_tokenizer(variables, tmp_path):
    variables |= {"tok": tiny_tokenizer(), "names": ["a"], "corpus": LATIN + GREEK}
    wb = Workbench(model_for(variables["tok"]))
    shown = Shown(panel := vocabulary.VocabularyPanel(wb))
    assert (panel.tokenizer, panel.texts) == ("tok", "corpus")
    shown.click("Dry run")
    promised = shown.facts["tokens"]
    assert len(wb.recipe) == 0
    panel.texts = "names"
    assert "Out of date" in shown.text
    panel.texts = "corpus"
    shown.click("Apply")
    assert f"→ {wb.model.config.vocab_size} " in promised
    size, panel.texts, panel.path = len(wb.trimmed_tokenizer), "a text file", str(tmp_path / "texts.txt")
    shown.click("Apply")
    assert "Cannot read" in shown.error
    (tmp_path / "texts.txt").write_text("\n".join(GREEK), "utf-8")
    shown.click("Apply")
    assert wb.model.config.vocab_size == len(wb.trimmed_tokenizer) < size
