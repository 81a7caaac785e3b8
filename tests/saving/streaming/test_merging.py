import copy
import json

import pytest
import torch
from safetensors.torch import save_file

import workbench
from tests import saved_folders
from tests.models import convnet, gpt2, images
from tests.surgery.merging.sources import METHODS, same_bits, tuned, written
from workbench import Workbench, WorkbenchError, merge_checkpoints, surgery
from workbench.cli import main


def files(folder, base):
    paths = [folder / name for name in ("base.pt", "a.safetensors", "b.pt")]
    torch.save(base.state_dict(), paths[0])
    save_file(tuned(base, 1).state_dict(), paths[1])
    torch.save({"model": {f"module.{name}": each for name, each in tuned(base, 2).state_dict().items()}}, paths[2])
    return paths[0], paths[1:]


def folders(folder, base):
    for seed, name in enumerate(["base", "a", "b"]):
        (tuned(base, seed) if seed else base).save_pretrained(folder / name)
    return folder / "base", [folder / "a", folder / "b"]


@pytest.mark.parametrize("method", METHODS)
def test_the_bits_are_those_of_the_edit(method, tmp_path):
    model = convnet().bfloat16()
    base, sources = files(tmp_path, model)
    options = {"method": method, "base": base, "weights": {"": [0.3, 0.6], "blocks.1": [2, 1]}, "target": "blocks"}
    merge_checkpoints(sources, tmp_path / "out", **options)
    surgery.merge(model, sources, **options)
    assert same_bits(written(tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("name", "method", "weights"),
    [
        ("mixtral", "ties", None),
        ("mixtral", "slerp", [[1, 0], [0, 1]]),
        ("dinov2_swiglu", "dare", None),
        ("vit", "dare_ties", {"kind:norm": [1, 3]}),
        ("marian", "ties", [[1, 2], 1]),
        ("wav2vec2", "slerp", None),
    ],
)
def test_a_merge_of_folders_loads_as_they_do_with_the_bits_of_the_edit(name, method, weights, tmp_path):
    model = saved_folders.build(name, 0)
    base, sources = folders(tmp_path, model)
    (sources[0] / "tokenizer.json").write_text("{}")
    merge_checkpoints(sources, tmp_path / "out", method=method, base=base, weights=weights)
    live = [type(model).from_pretrained(each) for each in sources]
    surgery.merge(model, [sources[0], live[1]], method=method, base=model, weights=weights)
    loaded, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert same_bits(loaded, model)
    assert written(tmp_path / "out").keys() == written(sources[0]).keys()
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_adapters_are_merged_as_peft_applies_them(tmp_path):
    import peft

    model, whole = gpt2(), []
    model.save_pretrained(tmp_path / "base")
    for seed, name in enumerate("ab", 1):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2 * seed, target_modules=["c_proj"], fan_in_fan_out=True, init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(model), config)
        adapted.save_pretrained(tmp_path / name)
        whole.append(adapted.merge_and_unload())
    adapters = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(WorkbenchError, match=r"is an adapter.*base="):
        merge_checkpoints(adapters, tmp_path / "out")
    merge_checkpoints(adapters, tmp_path / "out", method="task_arithmetic", base=tmp_path / "base")
    surgery.merge(expected := gpt2(), whole, method="task_arithmetic", base=model)
    surgery.merge(model, adapters, method="task_arithmetic", base=model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert same_bits(type(model).from_pretrained(tmp_path / "out"), model)


def test_depth_and_order_need_the_architecture_which_may_be_weightless(tmp_path):
    _, sources = files(tmp_path, model := convnet())
    for options in ({"weights": [[1, 0], [0, 1]]}, {"target": ["fc", "before:blocks"]}):
        with pytest.raises(WorkbenchError, match="model="):
            merge_checkpoints(sources, tmp_path / "out", **options)
    merge_checkpoints(sources, tmp_path / "out", weights=[[1, 0], [0, 1]], model=convnet().to("meta"), dtype="fp16")
    surgery.merge(model.half(), sources, weights=[[1, 0], [0, 1]])
    assert same_bits(written(tmp_path / "out"), model)


def test_a_merge_of_saved_models_restores_as_they_do(tmp_path):
    for seed, name in enumerate("ab"):
        wb = Workbench(convnet(seed), images())
        wb.remove("blocks.0")
        wb.replace_head(9)
        wb.save(tmp_path / name)
    sources = [tmp_path / "a", tmp_path / "b"]
    wb.merge(sources)
    merge_checkpoints(sources, tmp_path / "out")
    assert same_bits(workbench.restore(tmp_path / "out", convnet(5)), wb.model)


def test_a_refusal_writes_nothing_and_a_changed_source_is_merged_again(tmp_path):
    base, sources = files(tmp_path, convnet())
    out, good, before = tmp_path / "out", convnet(3).state_dict(), set(tmp_path.iterdir())
    for change, message in (
        ({"fc.bias": torch.full([5], torch.nan)}, "'fc.bias' holds NaN"),
        ({"fc.bias": torch.zeros(6)}, "'fc.bias'"),
        ({"gain": torch.ones(1)}, "has 'gain', which .* lacks"),
    ):
        torch.save(good | change, sources[1])
        with pytest.raises(WorkbenchError, match=message):
            merge_checkpoints(sources, out)
        assert set(tmp_path.iterdir()) == before
    for seed in (3, 4):
        torch.save(convnet(seed).state_dict(), sources[1])
        merge_checkpoints(sources, out, weights=[0, 1])
        assert same_bits(written(out), convnet(seed))
    with pytest.raises(WorkbenchError, match="would change the source"):
        merge_checkpoints([base, out], out)


def test_the_command(tmp_path, capsys):
    base, sources = files(tmp_path, model := convnet())
    command = ["merge", *map(str, sources), str(tmp_path / "out"), "--method", "ties", "--density", "0.4"]
    assert main(command) == 1
    assert "base=" in capsys.readouterr().err
    assert main([*command, "--base", str(base), "--weights", "fc=1,3", "--weights", "2,1", "--scale", "0.5"]) == 0
    surgery.merge(model, sources, method="ties", base=base, weights={"": [2, 1], "fc": [1, 3]}, density=0.4, scale=0.5)
    assert same_bits(written(tmp_path / "out"), model)


def test_a_forgotten_output_costs_no_source(tmp_path, capsys):
    for seed, name in enumerate("abc"):
        Workbench(convnet(seed)).save(tmp_path / name)
    sources = [str(tmp_path / name) for name in "abc"]
    assert main(["merge", *sources]) == main(["merge", *sources, str(tmp_path / "soup.pth")]) == 1
    assert "not a merge" in capsys.readouterr().err
    assert same_bits(written(tmp_path / "c"), convnet(2))
    assert main(["merge", *sources, "--overwrite"]) == main(["merge", *sources, "--weights=-1,2"]) == 0


@pytest.mark.parametrize("classes", [None, 9])
def test_a_head_that_the_base_lacks_is_the_first_sources(classes, tmp_path):
    base = {name: each for name, each in convnet().state_dict().items() if not name.startswith("fc.")}
    base |= {} if classes is None else {"fc.weight": torch.zeros(classes, 8), "fc.bias": torch.zeros(classes)}
    sources, options = [convnet(1), convnet(2)], {"method": "ties", "base": base, "target": ["stem", "blocks"]}
    merge_checkpoints(sources, tmp_path / "out", **options)
    surgery.merge(model := convnet(1), sources, **options)
    assert same_bits(written(tmp_path / "out"), model)


def test_weights_beyond_the_class_in_the_config_are_kept(tmp_path):
    from transformers import BertConfig, BertForPreTraining

    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8)
    _, sources = folders(tmp_path, BertForPreTraining(config))
    config.architectures = ["BertForMaskedLM"]  # which has no pooler, as in bert-base-uncased
    config.save_pretrained(sources[0])
    a, b = map(written, sources)
    del b["cls.seq_relationship.weight"], b["cls.seq_relationship.bias"]
    merge_checkpoints([sources[0], b], tmp_path / "out", weights=[[1, 2], [1, 2]])
    expected = {name: (each + b.get(name, each)) / 2 for name, each in a.items()}
    torch.testing.assert_close(written(tmp_path / "out"), expected)


def test_the_modules_of_sentence_transformers_come_along(tmp_path):
    _, sources = folders(tmp_path, gpt2())
    paths = ["", "1_Pooling", "2_Dense", "../b"]
    (sources[0] / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))
    for name in ("1_Pooling", "2_Dense", "checkpoint-1"):
        (sources[0] / name).mkdir()
        (sources[0] / name / "config.json").write_text(f'"{name}"')
    out = tmp_path / "out"
    merge_checkpoints(sources, out)
    save_file({"weight": torch.ones(2)}, sources[0] / "2_Dense/model.safetensors")
    with pytest.raises(WorkbenchError, match=r"2_Dense/model\.safetensors"):
        merge_checkpoints(sources, out)
    for weights in ([1, 2], [2, 1]):
        merge_checkpoints(sources, out, target="*", weights=weights)
    nested = sorted(file.relative_to(out).as_posix() for file in out.glob("*/*"))
    assert nested == ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    assert all((out / name).read_bytes() == (sources[0] / name).read_bytes() for name in nested)
    (out / "1_Pooling/notes.txt").write_text("mine")
    with pytest.raises(WorkbenchError, match=r"notes\.txt"):
        merge_checkpoints(sources, out, target="*")
    assert (out / "1_Pooling/notes.txt").read_text() == "mine"
