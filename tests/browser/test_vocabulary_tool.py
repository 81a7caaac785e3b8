from playwright.sync_api import expect

MODEL = """from workbench import Workbench
from torch import nn
wb = Workbench(nn.Sequential(nn.Embedding(561, 16), nn.Linear(16, 561)))
wb"""
DATA = """from tests.tiny_tokenizers import LATIN as texts, tiny_tokenizer
tokenizer = tiny_tokenizer()"""


def test_the_tool_finds_a_tokenizer_and_texts_in_the_notebook_and_trims(lab):
    lab.show(MODEL)
    lab.open_tab("Vocabulary")
    expect(lab.panel).to_contain_text("needs the model's tokenizer")
    lab.run(DATA)
    expect(lab.field("Texts")).to_contain_text("texts (12 texts)")
    lab.click("Dry run")
    expect(lab.panel.get_by_role("table", name="Why tokens stay")).to_contain_text("BPE merges")
    lab.panel.get_by_role("button", name="Apply").press("Enter")
    expect(lab.panel).to_contain_text("tokenizer = wb.trimmed_tokenizer")
    assert lab.value("len(wb.trimmed_tokenizer) == wb.model[1].out_features < 561")
