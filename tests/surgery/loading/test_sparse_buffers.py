import pytest
import torch
from torch import nn
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError
from workbench.training.resuming.resuming import resume
from workbench.training.resuming.saving import save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta state", "ignore:Sparse invariant checks")

FORMS = {
    "dense": lambda matrix: matrix,
    "coo": lambda matrix: matrix.to_sparse(),
    "rows": lambda matrix: matrix.to_sparse(1),
    "csr": lambda matrix: matrix.to_sparse_csr(),
    "csc": lambda matrix: matrix.to_sparse_csc(),
    "bsr": lambda matrix: matrix.to_sparse_bsr((2, 3)),
}


def graph_network(seed, form="coo", **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model[0].register_buffer("adjacency", FORMS[form](torch.randn(6, 6).relu()), **options)
    return model


@pytest.mark.parametrize("saved_as", FORMS)
@pytest.mark.parametrize("held_as", FORMS)
def test_a_buffer_loads_in_its_own_layout_and_is_undone(tmp_path, saved_as, held_as):
    torch.save(graph_network(0, saved_as).state_dict(), tmp_path / "saved.pth")
    wb = Workbench(graph_network(1, held_as))
    wb.load(tmp_path / "saved.pth", strict=True)
    loaded, expected = wb.model[0].adjacency, graph_network(0, held_as)[0].adjacency
    assert loaded.layout == expected.layout
    assert_close(loaded.to_dense(), expected.to_dense())
    assert any("Nothing changed" in note for note in wb.load(tmp_path / "saved.pth").notes)
    wb.undo()
    wb.undo()
    assert_close(wb.model.state_dict(), graph_network(1, held_as).state_dict())


def test_a_run_with_a_graph_too_large_to_make_dense_resumes(tmp_path):
    saved, fresh, ema = (graph_network(seed) for seed in range(3))
    for edges, model in enumerate((saved, fresh, ema), 5):
        ends = torch.randint(10**6, (2, edges))
        model[0].adjacency = torch.sparse_coo_tensor(ends, torch.rand(edges), (10**6, 10**6), check_invariants=True)
    save_checkpoint(tmp_path / "run.pth", saved, epoch=2)
    assert resume(tmp_path / "run.pth", fresh, ema=ema).next_epoch == 3
    assert_close(fresh.state_dict(), saved.state_dict())
    assert_close(ema.state_dict(), saved.state_dict())
    assert ema[0].adjacency._values().data_ptr() != fresh[0].adjacency._values().data_ptr()


def test_a_shared_buffer_stays_shared_and_follows_a_cast():
    source, model = graph_network(0), graph_network(1)
    for each in (source, model):
        each[1].register_buffer("adjacency", each[0].adjacency)
    wb = Workbench(model)
    wb.load(source.state_dict())
    assert model[0].adjacency is model[1].adjacency
    assert_close(model.state_dict(), source.state_dict())
    model.double()
    wb.undo(force=True)
    assert_close(model[1].adjacency, graph_network(1)[0].adjacency.double())


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_an_attached_average_follows_the_load_and_its_undo(form):
    wb, ema = Workbench(graph_network(1, form)), graph_network(2, form)
    wb.attach(ema=ema)
    wb.load(graph_network(0, form).state_dict())
    assert_close(ema.state_dict(), graph_network(0, form).state_dict())
    wb.undo()
    assert_close(ema.state_dict(), graph_network(2, form).state_dict())


def test_a_buffer_that_is_not_saved_is_left_alone():
    model = graph_network(1, persistent=False)
    Workbench(model).load(graph_network(0, persistent=False).state_dict(), strict=True)
    assert_close(model[0].weight, graph_network(0)[0].weight)
    assert_close(model[0].adjacency, graph_network(1)[0].adjacency)


def test_a_sparse_parameter_is_refused_by_name():
    model = graph_network(0)
    model[1].weight = nn.Parameter(model[1].weight.detach().to_sparse())
    with pytest.raises(WorkbenchError, match=r"'1\.weight' is sparse"):
        Workbench(model).load(graph_network(1).state_dict())
