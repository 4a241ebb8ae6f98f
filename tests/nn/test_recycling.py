"""A large output's memory is used again only when nobody can see it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.nn import SparseSoftmax
from tests.nn.operators import masked_softmax, randn, random_mask
from tests.nn.test_operator_kernels import bound

SHAPE = (1024, 1024)


def output(shape=SHAPE, dtype=torch.float32):
    return recycling_empty(shape, dtype=dtype, device=torch.device("cpu"))


def test_a_dropped_output_is_used_again_as_an_ordinary_tensor():
    with torch.inference_mode():
        address = output().data_ptr()
    in_the_way = torch.empty(SHAPE)
    again = output((512, 2048))
    assert again.data_ptr() == address != in_the_way.data_ptr()
    assert (again.shape, again.stride()) == ((512, 2048), (2048, 1))
    assert not again.is_inference() and not again._is_view()
    assert again.resize_(3, 1 << 20).fill_(1).sum() == 3 << 20


def test_sizes_that_alternate_each_keep_their_memory():
    def addresses():
        held = [output((rows, 1024)) for rows in (700, 1900, 700)]
        return sorted(y.data_ptr() for y in held)

    first, in_the_way = addresses(), [torch.empty(rows, 1024) for rows in (700, 1900)]
    assert addresses() == first and not {y.data_ptr() for y in in_the_way} & set(first)


def saved_for_backward(y):
    weight = torch.ones(SHAPE, requires_grad=True)
    loss = (weight * y).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def through_storage(y):
    storage = y.untyped_storage()
    return lambda: torch.empty(0).set_(storage)


HOLDERS = {
    "itself": lambda y: y.clone,
    "view": lambda y: y[3].clone,
    "data": lambda y: y.data.clone,
    "numpy": lambda y: y.numpy().copy,
    "dlpack": lambda y: torch.from_dlpack(y).clone,
    "storage": through_storage,
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_still_referred_to_is_left_alone(holder):
    read = HOLDERS[holder](output().fill_(1))
    output().fill_(2)
    assert (read() == 1).all()


def test_memory_that_went_to_another_process_is_left_alone():
    assert output().share_memory_().is_shared()
    assert not output().is_shared()


def test_another_size_dtype_or_thread_gets_its_own():
    address = output().data_ptr()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(output).result().data_ptr() != address
    assert output((2048, 1024), torch.bfloat16).dtype is torch.bfloat16
    assert output((1025, 1024)).untyped_storage().nbytes() == 1025 * 1024 * 4


def test_results_survive_later_calls_and_edits_of_dropped_ones():
    mask, inputs = random_mask(*SHAPE, density=0.01), [randn(*SHAPE, seed=seed) for seed in range(3)]
    module = bound(SparseSoftmax(nn.Softmax(-1), mask), "elementwise", inputs[0])
    module(inputs[0]).fill_(torch.nan)
    for x, y in zip(inputs, [module(x) for x in inputs], strict=True):
        torch.testing.assert_close(y, masked_softmax(x, mask))
