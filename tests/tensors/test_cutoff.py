import pytest
import torch

from workbench.tensors.cutoff import CutoffApplier, find_cutoff, keys_of, marks
from workbench.tensors.threshold import Keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("guess", [None, (0.0, 0.0), (0.5, 0.51), (1e30, torch.inf)], ids=str)
def test_it_takes_what_a_stable_sort_takes_however_wrong_the_guess(dtype, guess):
    torch.manual_seed(0)
    tensors = [
        torch.randn(300_001).to(dtype),
        torch.randn(7).to(dtype),
        (torch.randn(9, 15_000) * 4).round().to(dtype) / 4,
    ]
    keys, whole = Keys([dtype]), torch.cat([tensor.flatten() for tensor in tensors])
    order = whole.abs().argsort(stable=True)
    ends = guess and tuple(keys.of(torch.tensor(guess)).tolist())
    for k in (0, 5, int((whole.abs() < 0.5).sum()) + 20_000, len(whole)):
        cutoff = find_cutoff("abc", lambda n: keys_of(tensors[n], None, keys), k, keys, guess=ends, threads=2)
        marked, zeroed = [], []
        for number, tensor in enumerate(tensors):
            marked.append(
                marks(keys_of(tensor, None, keys), CutoffApplier(cutoff, number).flags, [tensor.numel()]).dense()
            )
            taker = CutoffApplier(cutoff, number)
            zeroed += [taker.zeroed(chunk, keys.of(chunk)) for chunk in tensor.flatten().split(50_000)]
        assert torch.equal(torch.cat(marked).nonzero().flatten(), order[:k].sort().values)
        assert torch.equal(torch.cat(zeroed), whole.index_fill(0, order[:k], 0))
