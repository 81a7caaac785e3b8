from playwright.sync_api import expect

MODEL = """from workbench import Workbench
from torch import nn
wb = Workbench(nn.Sequential(nn.Embedding(6, 16), nn.Linear(16, 6)))
wb"""
DATA = """from tokenizers import Tokenizer, models
vocab = {token: index for index, token in enumerate(["a", "b", "c", "ca", "ab", "abc"])}
tokenizer = Tokenizer(models.BPE(vocab, [("c", "a"), ("a", "b"), ("ab", "c")]))
texts = ["abc", "b"]"""


def test_the_tool_finds_a_tokenizer_and_texts_in_the_notebook_and_trims(lab):
    lab.show(MODEL)
    lab.open_tab("Vocabulary")
    expect(lab.panel).to_contain_text("needs the model's tokenizer")
    lab.run(DATA)
    expect(lab.field("Texts")).to_contain_text("texts (2 texts)")
    lab.click("Dry run")
    expect(lab.panel.get_by_role("table", name="Why tokens stay")).to_contain_text("BPE merges")
    lab.panel.get_by_role("button", name="Apply").press("Enter")
    expect(lab.panel).to_contain_text("tokenizer = wb.trimmed_tokenizer")
    assert lab.value("[wb.trimmed_tokenizer.encode('abc').ids, wb.model[1].out_features]") == [[4], 5]
