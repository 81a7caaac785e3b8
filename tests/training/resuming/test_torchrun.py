"""Two real processes, with gloo on the loopback interface. The checks themselves are in ranks.py."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import workbench
from tests.launching import torchrun
from tests.training.resuming import ranks
from workbench import WorkbenchError, training

ROOT = Path(__file__).parents[3]


def prepare_example(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({letter: number for number, letter in enumerate("abcdefgh")}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "llama")
    (folder / "text.txt").write_text("a b c d e f g h " * 10)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    wb = workbench.Workbench(LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)))
    wb.model.save_pretrained(folder / "llama")
    wb.remove("model.layers.1")
    wb.prune(amount=0.5, scope="global")
    wb.freeze("model.embed_tokens")
    wb.set_rates(lr=0.01, layer_decay=0.8)
    wb.recipe.save(folder / "recipe.yaml")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model, state = ranks.new_run()
    ranks.run_epoch(model, state, ranks.INPUTS)
    workbench.save_distributed(folder / "of-one", model, epoch=0, **state)
    prepare_example(folder)
    torchrun(ranks.__file__, folder)
    return folder


@pytest.mark.parametrize("check", ranks.CHECKS)
def test_on_two_ranks(folder, check):
    for rank in range(2):
        failure = json.loads((folder / f"rank-{rank}.json").read_text())[check]
        assert not failure, f"On rank {rank}:\n{failure}"


def test_one_process_resumes_what_two_saved(folder):
    model, state = ranks.new_run(pruned=False)
    resumed = workbench.resume(folder / "run", model, **state)
    assert (resumed.extras, resumed.restored) == ({"note": "kept"}, ["model", "optimizer", "scheduler"])
    assert torch.equal(workbench.open_checkpoint(resumed.path)["0.weight"], model[0].weight)
    ranks.run_epoch(model, state, ranks.INPUTS)
    ranks.assert_same(model, ranks.two_epochs_in_one_process(), 1e-5)


def test_the_example_ends_where_one_uninterrupted_process_does(folder, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    alone = ranks.run_example(folder, "alone", "--steps", "4")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    torch.testing.assert_close(
        dict(workbench.open_checkpoint(folder / "tuned" / "step-4")), dict(alone.state_dict()), atol=2e-4, rtol=0
    )
    assert (
        workbench.surgery.sparsity(p for name, p in alone.named_parameters() if p.ndim == 2 and "embed" not in name)
        == 0.5
    )


def test_a_folder_of_format_version_1_resumes():
    model, state = ranks.new_run(pruned=False)
    assert workbench.resume(Path(__file__).parent / "data" / "run-v1", model, **state).step == 3
    assert workbench.surgery.get_masks(model).keys() == {"0.weight", "2.weight", "4.weight"}
    assert [int(each["step"]) for each in state["optimizer"].state.values()] == [3] * 4


def test_what_does_not_fit_restores_nothing(tmp_path):
    model, state = ranks.new_run()
    ranks.run_epoch(model, state, ranks.INPUTS)
    workbench.save_distributed(tmp_path / "run", model, **state)
    other = ranks.network()
    with pytest.raises(WorkbenchError, match=r"optimizer .* does not fit"):
        workbench.resume(tmp_path / "run", other, optimizer=torch.optim.AdamW(other.parameters()))
    with pytest.raises(WorkbenchError, match=r"does not fit the model, at '4\.weight'"):
        workbench.resume(tmp_path / "run", other[:3])
    ranks.assert_same(other, ranks.network())

    workbench.save_distributed(tmp_path / "run", other, others={"teacher": model, "loss": torch.nn.PReLU(2)})
    with pytest.raises(WorkbenchError, match=r"loss .* does not fit"):
        workbench.resume(tmp_path / "run", ranks.network(), others={"teacher": other, "loss": torch.nn.PReLU(3)})
    ranks.assert_same(other, ranks.network())


def test_a_modules_extra_state_comes_back(tmp_path):
    class Counting(torch.nn.PReLU):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    saved, fresh = Counting(), Counting()
    saved.count = 5
    workbench.resume(workbench.save_distributed(tmp_path / "run", saved), fresh)
    assert fresh.count == 5


def test_an_average_goes_through_a_device_that_the_backend_serves(monkeypatch):
    class Reduced(Exception):
        pass

    def all_reduce(tensor):
        raise Reduced(tensor.device.type)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    for config, device in (("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")):
        monkeypatch.setattr(torch.distributed, "get_backend_config", lambda config=config: config)
        with pytest.raises(Reduced, match=device):
            training.average_over_ranks(3)


def test_an_averaged_copy_and_a_loaders_generator_come_back(tmp_path):
    def parts(model):
        return {"ema": torch.optim.swa_utils.AveragedModel(model), "others": {"loader": torch.Generator()}}

    model, state = ranks.new_run()
    saved, fresh = parts(model), parts(ranks.network())
    for _ in range(2):
        ranks.run_epoch(model, state, ranks.INPUTS)
        saved["ema"].update_parameters(model)
    saved["others"]["loader"].manual_seed(7)
    workbench.resume(workbench.save_distributed(tmp_path / "run", model, **saved), ranks.network(), **fresh)
    torch.testing.assert_close(fresh["ema"].state_dict(), saved["ema"].state_dict(), atol=0, rtol=0)
    assert fresh["others"]["loader"].initial_seed() == 7


def test_resuming_runs_no_code_from_the_metadata(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = workbench.save_distributed(tmp_path / "run", ranks.network()) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.storage_meta = Touch()
    file.write_bytes(pickle.dumps(metadata))
    with pytest.raises(WorkbenchError, match="no part of a checkpoint"):
        workbench.resume(file.parent, ranks.network())
    assert not (tmp_path / "ran").exists()


def test_the_helpers_in_a_single_process():
    model, loss = ranks.network(), torch.tensor(2.0, requires_grad=True)
    with training.rank_zero_first():
        assert training.wrap_ddp(model) is model
    assert training.average_over_ranks(loss).add_(1) == 3
    assert loss == 2
