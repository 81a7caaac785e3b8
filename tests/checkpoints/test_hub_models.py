"""The real files of four models, against what their own libraries make of them."""

import pytest
import safetensors
import timm
import torch
import transformers
from transformers.initialization import no_init_weights

from workbench import Workbench, diff, load_pretrained, open_checkpoint

pytestmark = pytest.mark.hub
TOKENS = torch.arange(1000, 1008)[None]


@pytest.mark.parametrize(
    ("repo", "kind", "example"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel", TOKENS),
        ("google-bert/bert-base-uncased", "BertModel", TOKENS),
        ("google/vit-base-patch16-224", "ViTForImageClassification", torch.ones(1, 3, 224, 224)),
    ],
    ids=["gpt2", "bert", "vit"],
)
def test_a_file_loads_as_transformers_loads_it(repo, kind, example):
    theirs = getattr(transformers, kind).from_pretrained(repo).eval()
    with no_init_weights():
        ours = type(theirs)(theirs.config).eval()
    ours.tie_weights()
    report = load_pretrained(ours, f"hf://{repo}")
    assert (report.share, report.missing, report.skipped) == (1, [], [])
    assert len(report.rules) <= 10
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(ours(example)[0], theirs(example)[0])


def test_gpt2_is_listed_by_depth_with_the_values_that_safetensors_reads():
    checkpoint = open_checkpoint("hf://openai-community/gpt2")
    table = checkpoint.table()
    assert list(dict.fromkeys(name.split(".")[1] for name in table.index if name[0] == "h")) == list(
        map(str, range(12))
    )
    with safetensors.safe_open(checkpoint.files[0], "pt") as file:
        assert set(table.index) == set(file.keys())
        assert table.loc["h.3.attn.bias", "zeros"] == (file.get_tensor("h.3.attn.bias") == 0).sum()
        assert table.loc["wpe.weight", "std"] == pytest.approx(file.get_tensor("wpe.weight").std().item(), rel=1e-5)


def test_a_diff_against_resnet18_finds_the_one_layer_that_was_pruned():
    wb = Workbench(timm.create_model("resnet18"))
    assert wb.load("hf://timm/resnet18.a1_in1k", strict=True).share == 1
    wb.prune("layer3.0.conv2", amount=0.25)
    found = diff("hf://timm/resnet18.a1_in1k", wb.model)
    assert found.changed == ["layer3.0.conv2.weight"]
    assert found.table().loc["layer3.0.conv2.weight", "mask_change"] == pytest.approx(0.25)


def test_an_onnx_export_pairs_with_its_original_and_shows_its_quantization():
    original, export = "hf://sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2"
    found = diff(original, export)
    assert (found.changed, found.added, len(found.unchanged)) == ([], [], 102)
    errors = diff(original, f"{export}/onnx/model_quantized.onnx").table().query("dtype_after == 'scaled int8'")
    assert len(errors) == 36
    assert errors["relative_change"].between(0.005, 0.05).all()
    assert open_checkpoint(f"{export}/onnx").files[0].name == "model.onnx"
