import copy

import pytest
import torch
from torch import nn

from tests.models import convnet, gpt2, images, mlp, rows, snapshot
from tests.surgery.merging.sources import same_bits, tuned
from workbench import Workbench, WorkbenchError, surgery


def constant(model, value):
    return {name: torch.full_like(each, value) for name, each in model.state_dict().items()}


def levels(model):
    return {name: round(float(each.flatten()[0]), 4) for name, each in model.state_dict().items()}


def test_the_last_target_gives_the_weights_and_the_rest_is_left_alone():
    wb = Workbench(convnet())
    head = wb.model.fc.weight.clone()
    weights = {nn.Conv2d: [1, 3], "blocks.1": [9, 1], "blocks.*.conv2.bias": [0, 1]}
    report = wb.merge([constant(wb.model, 0), constant(wb.model, 1)], weights=weights, target=["stem", "blocks"])
    found = levels(wb.model)
    names = [
        "stem.0.weight",
        "stem.1.weight",
        "blocks.1.conv1.weight",
        "blocks.1.bn.running_var",
        "blocks.1.conv2.bias",
    ]
    assert [found[name] for name in names] == [0.75, 0.5, 0.1, 0.1, 1]
    assert torch.equal(wb.model.fc.weight, head)
    assert "fc.weight" not in report.changed


def test_a_list_follows_depth_from_the_stem_to_the_head():
    model = convnet()
    surgery.merge(model, [constant(model, 0), constant(model, 1)], weights=[[1, 0, 1], [0, 1, 0]])
    names = ["stem.0.weight", "blocks.0.conv2.bias", "blocks.1.bn.running_mean", "blocks.2.conv1.weight", "fc.bias"]
    assert [levels(model)[name] for name in names] == [0, 0.5, 1, 0.5, 0]


def test_whole_numbers_come_from_the_heaviest_source_and_variances_stay_positive():
    base = convnet()
    base.register_buffer("order", torch.arange(4))
    base.stem[1].running_var.fill_(5)
    a, b, model = tuned(base, 1), tuned(base, 2), copy.deepcopy(base)
    b.order = b.order.flip(0)
    report = surgery.merge(model, [a, b], method="task_arithmetic", base=base, weights=[1, 3])
    assert model.order.tolist() == [3, 2, 1, 0]
    assert model.stem[1].num_batches_tracked == 2
    assert "'order' came from 'sources[1]'" in str(report)
    torch.testing.assert_close(model.stem[1].running_var, (a.stem[1].running_var + 3 * b.stem[1].running_var) / 4)


def test_statistics_are_measured_afresh_in_the_same_step():
    wb = Workbench(convnet(), images())
    before, sources = snapshot(wb.model), [tuned(wb.model, 1), tuned(wb.model, 2)]
    with pytest.raises(WorkbenchError, match="calibrate"):
        wb.merge(sources, reestimate_norms=True)
    wb.calibrate([images()])
    wb.merge(sources, reestimate_norms=True)
    torch.testing.assert_close(wb.model.stem[1].running_var, wb.model.stem[0](images()).var((0, 2, 3)))
    wb.undo()
    assert snapshot(wb.model) == before


def test_ties_are_merged_once_and_a_source_that_unties_them_is_refused(tmp_path):
    wb = Workbench(gpt2())
    other, own = tuned(wb.model, 1), wb.model.lm_head.weight.clone()
    other.save_pretrained(tmp_path)
    wb.merge([wb.model, tmp_path])
    assert wb.model.lm_head.weight is wb.model.transformer.wte.weight
    torch.testing.assert_close(wb.model.lm_head.weight, (own + other.lm_head.weight) / 2)
    with pytest.raises(WorkbenchError, match=r"'lm_head.weight' is tied to"):
        wb.merge([wb.model, other.state_dict() | {"lm_head.weight": own}])


def test_masks_grids_flags_and_adapters_survive():
    wb = Workbench(mlp(), rows())
    wb.prune("0", amount=0.5)
    wb.quantize("2", bits=3)
    wb.add_lora("4", rank=2)
    before, zeros = snapshot(wb.model), wb.model[0].weight == 0
    wb.merge([wb.model, mlp(1)])
    after = snapshot(wb.model)
    assert torch.equal(wb.model[0].weight == 0, zeros)
    assert max(len(row.unique()) for row in wb.model[2].weight) <= 8
    assert [name for name in after["tensors"] if after["tensors"][name] == before["tensors"][name]] == [
        "4.lora.A",
        "4.lora.B",
    ]
    assert [flag for _, flag in after["tensors"].values()] == [flag for _, flag in before["tensors"].values()]


def test_lora_factors_are_never_averaged_but_their_updates_are():
    sources = []
    for seed in (1, 2):
        surgery.add_lora(each := mlp(), rank=2, seed=seed)
        sources.append(tuned(each, seed))
    with pytest.raises(WorkbenchError, match=r"differ in the LoRA factors '0\.lora\.A'"):
        surgery.merge(sources[0], sources)
    surgery.merge(plain := mlp(), sources)
    torch.testing.assert_close(plain[0](rows()), (sources[0][0](rows()) + sources[1][0](rows())) / 2)


def test_codes_and_masks_that_the_model_holds_are_never_averaged():
    from torch.nn.utils import prune

    a, b = mlp(0), mlp(1)
    for each in (a, b):
        prune.l1_unstructured(each[0], "weight", 0.5)
    with pytest.raises(WorkbenchError, match=r"'0\.weight_mask' holds codes, scales or a mask"):
        surgery.merge(a, [a, b])
    surgery.merge(plain := mlp(), [a, b])
    torch.testing.assert_close(plain[0].weight, (a[0].weight + b[0].weight) / 2)


def test_sources_are_paired_as_a_load_pairs_them(tmp_path):
    a, b, model = convnet(1), convnet(2), convnet()
    torch.save({"state_dict": {f"module.net.{name}": each for name, each in a.state_dict().items()}}, tmp_path / "a.pt")
    foreign = {
        name.replace("fc.", "classifier."): each for name, each in b.state_dict().items() if "batches" not in name
    }
    surgery.merge(model, [tmp_path / "a.pt", foreign], rename={"classifier": "fc"})
    surgery.merge(expected := convnet(), [a, b])
    assert same_bits(model, expected)


def test_sources_may_be_a_glob(tmp_path):
    for seed in (1, 2):
        torch.save(mlp(seed).state_dict(), tmp_path / f"{seed}.pt")
    (wb := Workbench(mlp())).merge(tmp_path.glob("*.pt"))
    torch.testing.assert_close(wb.model[2].weight, (mlp(1)[2].weight + mlp(2)[2].weight) / 2)


def test_a_model_on_the_meta_device_is_filled():
    surgery.merge(model := mlp().to("meta"), [mlp(1), mlp(2)])
    torch.testing.assert_close(model[2].weight, (mlp(1)[2].weight + mlp(2)[2].weight) / 2)


def with_nan():
    model = convnet(1)
    model.fc.bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (lambda: convnet(classes=7), {}, r"'fc.weight': the checkpoint has 7×8 and the model 5×8"),
        (lambda: convnet(depth=2), {}, r"Missing from the checkpoint: 'blocks.2"),
        (lambda: convnet(depth=4), {}, r"more blocks than the others: 'blocks.3.conv1.weight'"),
        (with_nan, {}, r"'fc.bias' holds NaN in 'sources\[1\]'"),
        (convnet, {"method": "ties"}, r"'stem.0.weight'.*base="),
        (convnet, {"weights": {"fc": [1, -1]}}, r"'fc.weight'.*sum to zero"),
        (convnet, {"weights": [[1, 0], 0]}, r"'fc.weight'.*sum to zero"),
        (convnet, {"weights": [1]}, "a list of 2"),
        (convnet, {"weights": [1, float("nan")]}, "must be a number"),
        (convnet, {"weights": {"fx": [1, 1]}}, "No layer matches 'fx'"),
        (convnet, {"weights": [2, -1], "method": "ties", "base": convnet()}, "negative"),
        (convnet, {"density": 0.5}, "density is for"),
        (convnet, {"method": "dare", "density": 0}, "above 0"),
        (convnet, {"method": "mean"}, "method must be"),
        (convnet, {"rename": {"absent": "fc"}}, "renames no tensor"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(other, options, message):
    wb = Workbench(convnet())
    before = snapshot(wb.model)
    for dry_run in (True, False):
        with pytest.raises(WorkbenchError, match=message):
            wb.merge([convnet(2), other()], **options, dry_run=dry_run)
    assert snapshot(wb.model) == before
    assert not len(wb.recipe)


def test_the_recipe_and_the_code_repeat_it_until_a_source_changes(tmp_path):
    path, other, wb = tmp_path / "a.pt", mlp(2), Workbench(mlp())
    torch.save(mlp(1).state_dict(), path)
    report = wb.merge([path, other], method="dare_ties", base=wb.model, weights={"0": [1, [0, 2]]})
    assert report.code.startswith(f'wb.merge(["{path}", source_2], method="dare_ties", base=wb.model, weights=')
    exec(wb.code(), names := {"model": mlp(), "source_2": other})
    wb.recipe.save(tmp_path / "recipe.yaml")
    (again := Workbench(mlp())).apply(tmp_path / "recipe.yaml", callables={"source_2": other})
    assert same_bits(names["model"], wb.model)
    assert same_bits(again.model, wb.model)
    torch.save(mlp(3).state_dict(), path)
    with pytest.raises(WorkbenchError, match=r"a\.pt' has changed"):
        Workbench(mlp()).apply(tmp_path / "recipe.yaml", callables={"source_2": other})


def test_adapters_bring_the_head_that_their_base_lacks(tmp_path):
    import peft

    model, whole = convnet(), []
    base = {name: each.clone() for name, each in model.state_dict().items() if not name.startswith("fc.")}
    for seed, name in enumerate("ab", 1):
        fresh = convnet()
        fresh.fc = convnet(seed).fc
        config = peft.LoraConfig(r=2, target_modules=["conv1"], modules_to_save=["fc"], init_lora_weights=False)
        (adapted := peft.get_peft_model(fresh, config)).save_pretrained(tmp_path / name)
        whole.append(adapted.merge_and_unload().state_dict())
    adapters, wb = [tmp_path / "a", tmp_path / "b"], Workbench(model)
    wb.merge(adapters, base=base)
    for name, each in model.named_parameters():
        torch.testing.assert_close(each, (whole[0][name] + whole[1][name]) / 2)
    with pytest.raises(WorkbenchError, match=r"'base' does not fit.*'fc.weight'.*target=\['stem', 'blocks'\]"):
        wb.merge(adapters, base=base, method="ties")
