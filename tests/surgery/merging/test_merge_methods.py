"""Each method against its paper's formula, worked out on whole tensors in float64."""

import pytest
import torch
from torch import nn

from tests.surgery.merging.sources import METHODS
from workbench import WorkbenchError, surgery


class Holder(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.w = nn.Parameter(torch.zeros_like(like))


def merged(sources, base=None, **options):
    model = Holder(sources[0])
    surgery.merge(model, [{"w": each} for each in sources], base=None if base is None else {"w": base}, **options)
    return model.w.detach()


def drawn(count, size=300_001, dtype=torch.float32):
    """A base and its fine-tunes, of more than one chunk."""
    generator = torch.Generator().manual_seed(0)
    base = torch.randn(size, generator=generator)
    return base.to(dtype), [(base + 0.3 * torch.randn(size, generator=generator)).to(dtype) for _ in range(count)]


def close(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype))


def test_linear_is_the_weighted_mean():
    _, (a, b, c) = drawn(3)
    close(merged([a, b, c], weights=[1, 2, 5]), (a.double() + 2 * b + 5 * c) / 8)
    close(merged([a, b], weights=[1.5, -0.5]), 1.5 * a.double() - 0.5 * b)


@pytest.mark.parametrize("method", ["linear", "slerp"])
def test_the_ends_of_a_path_and_equal_sources_are_exact(method):
    _, (a, b) = drawn(2, 99)
    assert torch.equal(merged([a, b], method=method, weights=[1, 0]), a)
    assert torch.equal(merged([a, b], method=method, weights=[0, 1]), b)
    assert torch.equal(merged([a, a.clone()], method=method, weights=[0.3, 0.7]), a)


def test_slerp_turns_by_its_share_of_the_angle_and_keeps_the_length():
    _, (a, b) = drawn(2)
    a, b = (each.double() / each.double().norm() for each in (a, b))
    found = merged([a, b], method="slerp", weights=[0.75, 0.25])
    assert float(found.norm()) == pytest.approx(1)
    assert float((found @ a).acos()) == pytest.approx(0.25 * float((a @ b).acos()))
    assert float((found @ b).acos()) == pytest.approx(0.75 * float((a @ b).acos()))
    close(merged([torch.zeros_like(a), b], method="slerp"), b / 2)
    close(merged([-b, b], method="slerp"), 0 * b)


def test_task_arithmetic_adds_and_subtracts_changes():
    base, (a, b) = drawn(2)
    close(merged([a, b], base, method="task_arithmetic"), a.double() + b - base)
    close(merged([a, b], base, method="task_arithmetic", weights=[1, -1], scale=0.4), base + 0.4 * (a.double() - b))


def test_ties_by_hand():
    a, b = torch.tensor([4.0, -3, 0.1, 2, 0.2, 5]), torch.tensor([2.0, 5, 0.3, 0.1, -1, -6])
    found = merged([1 + a, 1 + b], torch.ones(6), method="ties", density=0.67)
    close(found, 1 + torch.tensor([3.0, 5, 0, 2, -1, -6]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the latter has many ties at the threshold
def test_ties_trims_elects_and_averages(dtype):
    base, sources = drawn(3, dtype=dtype)
    weights, densities = torch.tensor([[1.0], [2], [0.5]]), [0.2, 0.5, 1]
    vectors = torch.stack([each.float() - base.float() for each in sources]).double()
    for vector, density in zip(vectors, densities, strict=True):
        vector[vector.abs().argsort(descending=True, stable=True)[int(density * len(vector)) :]] = 0
    agrees = vectors.sign() == torch.where((vectors * weights).sum(0) >= 0, 1, -1)
    mean = ((vectors * weights * agrees).sum(0) / (weights * agrees).sum(0)).nan_to_num()
    found = merged(sources, base, method="ties", weights=weights[:, 0], density=densities, scale=0.7)
    close(found, base + 0.7 * mean)


def test_dare_drops_independently_rescales_and_follows_its_seed():
    base, state = torch.zeros(600_000), torch.get_rng_state()
    found = merged([base + 1, base + 2], base, method="dare", density=0.25)
    values, counts = found.unique(return_counts=True)
    assert values.tolist() == [0, 4, 8, 12]
    assert (counts / len(base)).tolist() == pytest.approx([9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.003)
    assert not torch.equal(found[:1000], found[1 << 18 :][:1000])
    assert torch.equal(found, merged([base + 1, base + 2], base, method="dare", density=0.25))
    assert not torch.equal(found, merged([base + 1, base + 2], base, method="dare", density=0.25, seed=1))
    assert torch.equal(state, torch.get_rng_state())
    elected = merged([base + 1, base - 2], base, method="dare_ties", density=0.25)
    assert elected.unique().tolist() == [-8, 0, 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64])
def test_other_dtypes_scalars_and_empty_tensors(dtype):
    for shape in [(), (0, 3), (5, 3)]:
        a, b = torch.randn(2, *shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
        close(merged([a, b]), (a.to(torch.complex128 if dtype.is_complex else torch.float64) + b) / 2)
        close(merged([a], b, method="ties", density=1), a)


@pytest.mark.parametrize("method", METHODS)
def test_nan_is_found_even_where_it_is_dropped_and_a_shared_infinity_stays(method):
    base, (a, b) = drawn(2, 50)
    options = {"method": method, **({"density": 0.01} if method in METHODS[3:] else {})}
    for each in (base, a, b):
        each[3] = -torch.inf
    assert merged([a, b], base, **options).isfinite().tolist() == [index != 3 for index in range(50)]
    for bad, text in ((torch.nan, "NaN"), (torch.inf, "an infinite value")):
        b[7] = bad
        with pytest.raises(WorkbenchError, match=rf"'w' holds {text} in 'sources\[1\]'"):
            merged([a, b], base, **options, weights=[1, 0])


def test_a_result_past_the_range_of_its_dtype_is_refused():
    large = torch.full([4], 40_000.0, dtype=torch.float16)
    with pytest.raises(WorkbenchError, match="'w' has values that float16 cannot hold"):
        merged([large, large], 0 * large, method="task_arithmetic")
