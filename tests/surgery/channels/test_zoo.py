import copy

import pytest

from tests.surgery.channels import oracle
from tests.zoo import ZOO
from workbench.surgery.channels import slim


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_model_loses_a_tenth_and_equals_the_zeroed_model(name):
    original, inputs = ZOO[name]()
    model = copy.deepcopy(original)
    report = slim(model, inputs, amount=0.25)
    assert report.parameters == (oracle.size(original), oracle.size(model))
    assert oracle.size(model) <= 0.9 * oracle.size(original)
    assert oracle.distance(model, oracle.zeroed(original, report.kept), oracle.other_inputs(inputs)) < 1e-4
