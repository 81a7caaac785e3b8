import numpy as np
import pytest
import torch

from workbench import WorkbenchError, surgery
from workbench.tensors.statistics import StatisticsCache, statistics

WEIGHT = torch.tensor([[0.0, 1, 2], [0, 0, -3]])


def test_sparsity_overall_and_along_axes():
    assert surgery.sparsity(WEIGHT) == 0.5
    assert surgery.sparsity([WEIGHT, torch.ones(6)]) == 0.25
    assert surgery.density([WEIGHT, torch.ones(6)]) == 0.75
    assert surgery.sparsity(WEIGHT, 1).tolist() == [1, 0.5, 0]
    assert torch.equal(surgery.density(WEIGHT, (1, 0)), (WEIGHT != 0).T.float())


def test_samples_come_from_their_own_slice():
    tensor = torch.arange(3.0)[None, :, None].expand(4, 3, 5)
    assert surgery.sample(tensor, 2, dim=1).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert set(surgery.sample(tensor, 100, seed=0).tolist()) == {0, 1, 2}


def test_kth_magnitude_counts_from_one():
    assert [surgery.kth_magnitude([WEIGHT, torch.tensor([-0.5])], k) for k in (3, 4, 7)] == [0, 0.5, 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: surgery.kth_magnitude(WEIGHT, 7),
        lambda: surgery.kth_magnitude(WEIGHT, 0),
        lambda: surgery.sparsity(WEIGHT, 2),
        lambda: surgery.sparsity([1, 2]),
        lambda: surgery.sample(torch.empty(0), 1),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(WorkbenchError):
        call()


@pytest.mark.parametrize("size", [3000, 600_000])
def test_histograms_are_close_to_numpys_and_counts_exact(size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    values[:100], values[100:103], values[103:105] = 0, torch.nan, -torch.inf
    (found,) = statistics([values])
    assert (found.size, found.zeros, found.nans, found.infinities) == (size, 100, 3, 2)
    counts, edges = found.histogram(20)
    expected, _ = np.histogram(values[105:].numpy(), edges)
    assert np.abs(counts - expected).max() < 0.01 * expected.max()


def test_the_cache_sees_a_write_that_the_version_counter_misses():
    cache, tensor = StatisticsCache(), torch.ones(100_000)
    assert cache([tensor])[0] is cache([tensor])[0]
    tensor.numpy()[54_321] = 0
    assert cache([tensor])[0].zeros == 1
