"""`slim(only="experts")`."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import workbench
from tests import mixtures
from tests.mixtures import tokens, top_two, with_eight_experts
from workbench import Workbench, WorkbenchError, surgery
from workbench.analysis.experts import usage
from workbench.surgery.cut import Cut

LAST = "model.layers.1.mlp"


def features(seed=0):
    return 3 * torch.rand(40, 8, generator=torch.Generator().manual_seed(seed)) - 1


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_state(model, expected):
    assert list(model.state_dict()) == list(expected)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def barred(model, removed, monkeypatch):
    """A copy whose routers give those experts a logit of -inf, and whose correction bias cannot bring them back."""
    model, linear, by_weight = copy.deepcopy(model), nn.functional.linear, {}
    for name, gone in removed.items():
        block = model.get_submodule(name)
        router = block.gate if hasattr(block, "gate") else block.router
        by_weight[id(router.weight)] = gone
        if hasattr(router, "e_score_correction_bias"):
            router.e_score_correction_bias[gone] = -torch.inf

    def barring(x, weight, bias=None):
        logits = linear(x, weight, bias)
        logits[..., by_weight.get(id(weight), [])] = -torch.inf
        return logits

    monkeypatch.setattr(nn.functional, "linear", barring)
    return model


@pytest.mark.parametrize("family", mixtures.EIGHT_EXPERTS)
def test_a_cut_equals_barred_routing_and_plain_transformers_loads_it(family, monkeypatch, tmp_path):
    model = with_eight_experts(family)
    original, before, config = copy.deepcopy(model), state(model), model.config.to_dict()
    wb = Workbench(model, tokens())
    wb.calibrate([tokens(4, seed=1)], augment=False)
    report = wb.slim(amount=0.25, only="experts")
    assert list(report.sizes.values()) == [(8, 6)] * 2
    assert report.checks == ["barred routing"]
    assert report.result["from_pretrained"]
    assert any("generation" in check for check in report.checked)
    assert not [name for name in report.changed if "shared" in name]
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    unseen = tokens(8, seed=5)
    with torch.no_grad():
        actual = model(unseen).logits
        torch.testing.assert_close(loaded(unseen).logits, actual)
        assert not torch.allclose(original(unseen).logits, actual, atol=1e-3)
        torch.testing.assert_close(barred(original, report.removed, monkeypatch)(unseen).logits, actual)
    monkeypatch.undo()
    ours, theirs = (each(unseen, labels=unseen, output_router_logits=True).loss for each in (model, loaded))
    torch.testing.assert_close(ours, theirs)
    ours.backward()
    wb.undo()
    assert_state(model, before)
    assert model.config.to_dict() == config
    torch.testing.assert_close(model(unseen).logits, original(unseen).logits)


def test_a_list_of_experts_closes_ranks_and_is_restored(monkeypatch, tmp_path):
    model = top_two()
    wb = Workbench(model, features())
    report = wb.slim(only="experts", indices={"0": [0, 3], "1.experts": [-2]})
    assert [len(block.experts) for block in model[:2]] == [block.n for block in model[:2]] == [4, 5]
    assert model[0].gate.out_features == 4
    assert model[0].shared[0].out_features == 6
    wb.save(tmp_path / "saved")
    torch.save(top_two().state_dict(), tmp_path / "source.pth")
    workbench.apply_to_checkpoint(wb.recipe, tmp_path / "source.pth", tmp_path / "streamed", progress=False)
    for folder in ("saved", "streamed"):
        restored = workbench.restore(tmp_path / folder, top_two())
        assert_state(restored, state(model))
        assert torch.equal(restored(features(1)), model(features(1)))
    actual = model(features(1))
    torch.testing.assert_close(barred(top_two(), report.removed, monkeypatch)(features(1)), actual)


@pytest.mark.parametrize("build", [mixtures.Handwritten, mixtures.Listed])
def test_mixtures_that_no_name_gives_away(build):
    model = build()
    surgery.slim(model, features(), amount=0.5, only="experts")
    assert model.pick.out_features == 2
    assert model.last.out_features == 4


class Sorting(nn.Module):
    """Every axis is 8 long, the router is noisy and sorts, and the count is in a plain config."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.settings, self.norm = SimpleNamespace(n_experts=8), nn.LayerNorm(8)
        self.w_gate, self.bank, self.shift = (nn.Parameter(torch.randn([8] * axes)) for axes in (2, 3, 2))

    def forward(self, x):
        logits = self.norm(x) @ self.w_gate
        values, chosen = (each[:, :3] for each in (logits + torch.randn_like(logits)).sort(descending=True))
        gates = (nn.functional.one_hot(chosen, self.settings.n_experts) * values.softmax(-1)[..., None]).sum(1)
        return (gates[..., None] * (torch.einsum("ti,eio->teo", x, self.bank) + self.shift)).sum(1)


def test_top_k_and_the_axes_come_from_the_run():
    wb = Workbench(Sorting(), features())
    with pytest.raises(WorkbenchError, match="picks the top 3"):
        wb.slim(amount=0.75, only="experts")
    report = wb.slim(amount=0.5, only="experts")
    assert {name: list(axes) for name, axes in report.kept.items()} == {"w_gate": [1], "bank": [0], "shift": [0]}


def test_what_cannot_be_cut_says_why():
    model = top_two()
    model[0].gate.register_buffer("by_token", torch.randint(6, (50, 2)))
    assert "table of whole numbers" in surgery.slim(model, features(), amount=0.5, only="experts").skipped["0"]
    assert [len(block.experts) for block in model[:2]] == [6, 3]
    with pytest.raises(WorkbenchError, match="Found no mixture of experts"):
        surgery.slim(nn.Linear(8, 4), features(), amount=0.5, only="experts")


def test_scores_are_routing_weight_times_output_norm_without_padding():
    model, ids, mask = with_eight_experts("mixtral"), tokens(4), torch.ones(4, 12, dtype=torch.long)
    mask[1:, 5:] = 0
    batch, block, seen = {"input_ids": ids, "attention_mask": mask}, model.get_submodule(LAST), []
    with block.register_forward_pre_hook(lambda module, args: seen.append(args[0][mask.bool()])):
        model(**batch)
    expected, counts = np.zeros(8), np.zeros(8)
    for x in seen[0].detach():
        weights, chosen = (block.gate.weight @ x).softmax(0).topk(2)
        for weight, expert in zip(weights / weights.sum(), chosen, strict=True):
            gate, up = (block.experts.gate_up_proj[expert] @ x).chunk(2)
            expected[expert] += (
                weight * (block.experts.down_proj[expert] @ (nn.functional.silu(gate) * up)).norm()
            ).item()
            counts[expert] += 1
    wb = Workbench(model, batch)
    wb.calibrate([batch], augment=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(usage._Meter, "_by_slot", lambda self: None)
        by_silencing = wb.expert_usage().loc[LAST]
    for found in (wb.expert_usage().loc[LAST], by_silencing):
        np.testing.assert_allclose(found["score"], expected / len(seen[0]), rtol=1e-4)
        np.testing.assert_allclose(found["share"], counts / len(seen[0]))
    assert wb.slim(amount=0.25, only="experts").removed[LAST] == sorted(np.argsort(expected, stable=True)[:2])


def test_a_busy_expert_that_adds_nothing_and_an_idle_one_go_first():
    model = top_two()
    with torch.no_grad():
        model[0].gate.bias[[1, 4]] = torch.tensor([2.0, -50.0])
        for parameter in model[0].experts[1][2].parameters():
            parameter.zero_()
        for parameter in model[0].experts[4].parameters():
            parameter *= 10
    wb = Workbench(model, features())
    assert wb.expert_usage("0")["share"].iloc[[1, 4]].tolist() == [1, 0]
    scores = wb.expert_usage("0")["score"]
    assert scores.iloc[1] == scores.iloc[4] == 0 < scores.max()
    assert 4 not in wb.slim("0", 0.5, only="experts", scores="magnitude", dry_run=True).removed["0"]
    report = wb.slim("0", 0.5, only="experts")
    assert {1, 4} < set(report.removed["0"])
    assert "on the example inputs" in report.notes[0]
    assert len(model[1].experts) == 6


def test_expert_groups_lose_the_same_number():
    wb = Workbench(with_eight_experts("deepseek_v3"), tokens())
    assert wb.slim(LAST, 0.25, only="experts", scores=range(8), dry_run=True).removed == {LAST: [0, 4]}
    with pytest.raises(WorkbenchError, match="2 groups of 4, which must each lose the same"):
        wb.slim(LAST, only="experts", indices=[0, 1])
    with pytest.raises(WorkbenchError, match=r"needs 2 in each\. Remove at most 4"):
        wb.slim(amount=0.75, only="experts")


def test_a_global_ranking_and_multiples():
    wb, scores = Workbench(top_two(), features()), {"0": [1, 1, 1, 1, 1, 9], "1": [5, 5, 5, 5, 5, 4]}
    options = {"only": "experts", "scores": scores, "dry_run": True}
    assert wb.slim(amount=0.42, scope="global", **options).removed == {"0": [1, 2, 3, 4], "1": [5]}
    assert wb.slim(amount=0.2, multiple_of=4, **options).sizes == {"0": (6, 4), "1": (6, 4)}


def test_uneven_layers_are_reported_and_evened_out_later():
    model = with_eight_experts("mixtral")
    wb = Workbench(model, tokens())
    notes = " ".join(wb.slim(LAST, only="experts", indices=[2]).notes)
    assert "will not load it" in notes
    assert "load-balancing loss" in notes
    assert model.config.num_local_experts == 8
    assert wb.slim(only="experts", indices={"model.layers.0": [0, 1], LAST: [5]}).result["from_pretrained"]
    assert model.config.num_local_experts == model.num_experts == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amount": 0.8}, r"leave '0' with 1 expert of 6, but its router picks the top 2 .* at most 4"),
        ({"amount": 0.99}, "picks the top 2"),
        ({"amount": 0.9, "scope": "global"}, "only 8 can go"),
        ({"target": "0", "indices": [0, 1, 2, 3, 4]}, "picks the top 2"),
        ({"target": "0", "indices": [6]}, "no index 6"),
        ({"target": "0", "indices": 1}, "list of whole numbers"),
        ({"indices": [1]}, "must say which it is for"),
        ({"indices": {"2": [1]}}, "No mixture of experts is named '2'"),
        ({"target": "0", "amount": 0.5, "scores": [1, 2]}, "must be 6 numbers"),
        ({"target": "0.shared", "amount": 0.5}, "no experts in the target"),
        ({"amount": 0.5, "only": ["experts", "heads"]}, "a call of their own"),
        ({"amount": 0.5, "repair": True}, "wb.calibrate"),
    ],
)
def test_a_bad_request_changes_nothing(options, message):
    model = top_two()
    with pytest.raises(WorkbenchError, match=message):
        Workbench(model, features()).slim(**{"only": "experts"} | options)
    assert_state(model, state(top_two()))


def test_a_plain_slim_keeps_every_expert():
    model = with_eight_experts("mixtral")
    surgery.slim(model, tokens(), amount=0.25, scores="magnitude")
    assert len(model.get_submodule(LAST).experts.down_proj) == model.config.num_local_experts == 8


def test_the_check_catches_a_wrong_cut(monkeypatch):
    model, apply = with_eight_experts("gpt_oss"), Cut.apply
    before = state(model)

    def wrong_rows(cut, tree, journal):
        cut.kept[f"{LAST}.experts.down_proj_bias"][0] = np.arange(6)
        apply(cut, tree, journal)

    monkeypatch.setattr(Cut, "apply", wrong_rows)
    with pytest.raises(WorkbenchError, match=f"the output of '{LAST}' differs"):
        surgery.slim(model, tokens(), LAST, only="experts", indices=[0, 1])
    assert_state(model, before)


def test_code_that_names_an_expert_by_position_is_refused():
    class WithFavorite(mixtures.TopTwo):
        def forward(self, x):
            return super().forward(x) + self.experts[1](x)

    model = nn.Sequential(WithFavorite())
    with pytest.raises(WorkbenchError, match="barred from routing, but the output of '0' differs"):
        surgery.slim(model, features(), only="experts", indices=[0])
    assert len(model[0].experts) == model[0].n == 6


def test_ties_in_bfloat16_do_not_fail_a_right_cut():
    model = with_eight_experts("qwen3_moe").bfloat16()
    with torch.no_grad():
        model.get_submodule(LAST).gate.weight.zero_()
    assert surgery.slim(model, tokens(16), amount=0.5, only="experts", scores="magnitude").error < 1e-2


def test_masks_an_optimizer_and_the_recipe_follow():
    model = with_eight_experts("gpt_oss")
    wb, stack = Workbench(model, tokens()), model.get_submodule(LAST).experts.down_proj
    wb.prune("*.experts", amount=0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    wb.attach(optimizer)
    model(tokens(), labels=tokens()).loss.backward()
    optimizer.step()
    moments, zeros = optimizer.state[stack]["exp_avg"].clone(), stack == 0
    report = wb.slim(amount=0.25, only="experts")
    kept = report.kept[f"{LAST}.experts.down_proj"][0]
    assert "sampled from the model" in report.notes[0]
    assert torch.equal(optimizer.state[stack]["exp_avg"], moments[kept])
    assert report.code == 'wb.slim(amount=0.25, only=["experts"])'
    again = Workbench(with_eight_experts("gpt_oss"), tokens(seed=3))
    again.apply(wb.recipe)
    assert_state(again.model, state(model))
    optimizer.param_groups[0]["lr"] = 0.1
    model(tokens(), labels=tokens()).loss.backward()
    optimizer.step()
    assert torch.equal(stack == 0, zeros[kept])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_stream_equals_the_cut_in_memory(family, tmp_path):
    model, source = with_eight_experts(family), tmp_path / "source"
    model.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    for alias, name in model.config.attribute_map.items():  # files on the hub have either name
        config |= {alias: config.pop(name)} if "experts" in name and name in config else {}
    (source / "config.json").write_text(json.dumps(config))
    wb = Workbench(model, tokens())
    wb.calibrate([tokens(seed=1)], augment=False)
    wb.slim(amount=0.25, only="experts")
    workbench.apply_to_checkpoint(wb.recipe, source, tmp_path / "recorded", progress=False)
    assert_state(type(model).from_pretrained(tmp_path / "recorded"), state(model))

    wb.undo()
    wb.slim(amount=0.5, only="experts", scores="magnitude")
    typed = {"version": 1, "steps": [{"edit": "slim", "request": {"amount": 0.5, "only": "experts"}}]}
    workbench.apply_to_checkpoint(typed, source, tmp_path / "typed", progress=False)
    assert_state(type(model).from_pretrained(tmp_path / "typed"), state(model))


def test_a_model_that_cannot_run_without_weights_is_planned_unchecked(tmp_path):
    class Named(mixtures.TopTwo):
        n = property(lambda self: self.num_experts, lambda self, count: setattr(self, "num_experts", count))

    torch.save(top_two().state_dict(), tmp_path / "source.pth")
    with pytest.raises(WorkbenchError, match=r"whether '0\.n' counts the experts"):
        Workbench(top_two().to("meta")).slim(amount=0.5, only="experts")
    wb = Workbench(top_two(Named).to("meta"), weights=tmp_path / "source.pth")
    with pytest.raises(WorkbenchError, match="picks the top 2"):
        wb.slim(amount=0.9, only="experts")
    assert "Not checked" in wb.slim(amount=0.5, only="experts").summary
    wb.save(tmp_path / "out")
    expected = top_two()
    surgery.slim(expected, features(), amount=0.5, only="experts", scores="magnitude")
    restored = workbench.restore(tmp_path / "out", top_two(Named))
    assert torch.equal(restored(features()), expected(features()))
