"""Calibration and recovery run each batch from the state that the model was given in, and leave it so."""

import copy

import pytest
import torch

from sparta_tune import sparsify
from tests.pruning.models import Growing, same_weights, tiny


@pytest.fixture(params=["table", "dynamic rope"])
def case(request):
    """A model, a batch that changes its state, and a shorter one that would see the change."""
    if request.param == "table":
        return Growing().double(), torch.randn(4, 24, 16).double(), torch.randn(4, 12, 16).double()
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny("llama", max_position_embeddings=4, rope_parameters=rope).double()
    return model, torch.randint(50, (4, 24)), torch.randint(50, (4, 12))


def assert_as_new(model, unused, x):
    unused.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x)[0], unused(x)[0], rtol=0, atol=0)


def test_the_order_of_calibration_batches_does_not_matter(case):
    model, long, short = case
    other, unused = copy.deepcopy(model), copy.deepcopy(model)
    sparsify.prune(model, 0.5, "sparsegpt", calibration=[short, long, short])
    sparsify.prune(other, 0.5, "sparsegpt", calibration=[long, short, short])
    same_weights(model, other, 1e-9)
    assert_as_new(model, unused, short)


def test_recover_leaves_the_model_and_the_teacher_in_their_state(case):
    teacher, long, short = case
    model, *unused = (copy.deepcopy(teacher) for _ in range(3))
    sparsify.prune(model, 0.5)
    found = sparsify.recover(model, teacher, [short, long], steps=6)
    again = sparsify.recover(copy.deepcopy(model), teacher, [short], time_budget=0)
    assert found.loss_after == pytest.approx(again.loss_before)
    assert_as_new(model, unused[0], short)
    assert_as_new(teacher, unused[1], short)


def test_no_random_numbers_are_used_up():
    teacher, batches = Growing(), list(torch.randn(2, 4, 4, 16))
    teacher.register_forward_hook(lambda module, args, y: y + torch.randn_like(y))
    model, state = copy.deepcopy(teacher), torch.get_rng_state()
    sparsify.prune(model, 0.5, "wanda", calibration=batches)
    found = sparsify.recover(model, teacher, batches, steps=3)
    assert torch.equal(torch.get_rng_state(), state) and found.loss_before < 0.5  # both drew the same noise
