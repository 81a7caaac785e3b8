import random

import pytest
import torch

from workbench.tensors.bitmask import BitMask, marked_values, put_marked, zero_marked
from workbench.tensors.threshold import Magnitudes

DRAWS = [
    lambda n: torch.randn(n),
    lambda n: torch.randint(-3, 4, (n,)).float(),
    lambda n: torch.randn(n) * (torch.rand(n) < 0.3),
    lambda n: torch.arange(n).float() % 31,  # in step with the sample's stride
    lambda n: torch.randn(n).mul(30).exp(),
    lambda n: torch.zeros(n).neg(),
]


@pytest.mark.parametrize("seed", range(40))
def test_the_smallest_equal_a_stable_sort(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = rng.choice([[torch.float32], [torch.float16], [torch.bfloat16], [torch.float16, torch.float64]])
    sizes = [rng.choice([1, 7, 1000, 70_001, 1_200_003 if seed < 4 else 64]) for _ in range(rng.randint(1, 4))]
    tensors = [rng.choice(DRAWS)(size).to(rng.choice(dtypes)) for size in sizes]
    values, order = torch.cat([tensor.double().abs() for tensor in tensors]).sort(stable=True)
    magnitudes = Magnitudes({str(number): tensor for number, tensor in enumerate(tensors)})
    for k in (1, rng.randint(1, len(values)), len(values)):
        masks, threshold = magnitudes.smallest(k)
        assert threshold == magnitudes.kth(k) == values[k - 1]
        marked = torch.cat([mask.dense(torch.device("cpu")) for mask in masks]).nonzero()[:, 0]
        assert torch.equal(marked, order[:k].sort().values)


@pytest.mark.parametrize("shape", [(1,), (3, 5), (4, 3, 5, 5), (700, 1501)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_packed_mask_acts_as_a_dense_one(shape, transposed):
    torch.manual_seed(0)
    tensor = torch.randn(shape).transpose(0, -1) if transposed else torch.randn(shape)
    dense = torch.rand(tensor.shape) < 0.4
    mask, expected, taken = BitMask.from_dense(dense), tensor.masked_fill(dense, 0), tensor[dense]
    assert mask.count() == dense.sum()
    assert mask.bits.numel() == (tensor.numel() + 7) // 8
    assert torch.equal(marked_values([tensor], [mask])[0][1], taken)
    zero_marked([tensor], [mask])
    assert torch.equal(tensor, expected)


@pytest.mark.parametrize("zeros", [slice(0), slice(5, 9), slice(2000, None)])
def test_marked_values_go_back_where_they_were_across_slabs(zeros, monkeypatch):
    monkeypatch.setattr("workbench.tensors.chunks._SLAB", 512)
    torch.manual_seed(0)
    tensor = torch.randn(3001).bfloat16()
    tensor[zeros] = 0
    before, [mask] = tensor.clone(), Magnitudes({"": tensor}).smallest(1500)[0]
    assert torch.equal(mask.dense().nonzero()[:, 0], before.abs().sort(stable=True)[1][:1500].sort()[0])
    [(where, values)] = marked_values([tensor], [mask])
    assert torch.equal(values, before[mask.dense() & (before != 0)])
    zero_marked([tensor], [mask])
    put_marked(tensor, where, values)
    assert torch.equal(tensor, before)
