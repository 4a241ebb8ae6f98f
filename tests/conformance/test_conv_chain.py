"""What a chain of convolutions leaves out, and what its pooling passes on."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.kernels.cpu.conv.propagation import narrow
from sparta_tune.masks import Mask
from sparta_tune.ops import all_ops
from sparta_tune.ops.conv_chain import Stage
from tests.conformance.cases_conv_chain import problem, square
from tests.conformance.harness import check, kernel_for, nan_empty

FAMILY, CONFIG = families("conv_chain", "cpu")["direct"], {"band": 64, "images": 2}
WINDOWS = st.sampled_from([square(1), square(1, 2), square(2), square(3, 1, 1), square(1, 1, 1)])


@given(
    widths=st.lists(st.integers(1, 20), min_size=3, max_size=5),
    live=st.sampled_from([0.3, 0.8]),
    seed=st.integers(0, 1000),
    data=st.data(),
)
def test_any_dead_channels_fold_exactly(widths, live, seed, data):
    options = WINDOWS, st.sampled_from(["", "relu", "relu6"]), st.sampled_from([None, square(3, 1, 1)])
    stages = [Stage(*pair, *map(data.draw, options)) for pair in itertools.pairwise(widths)]
    own = problem(stages, (17, 20), torch.float32, torch.Generator().manual_seed(seed), live=live)
    check(FAMILY, own, CONFIG, open_device("cpu"))


def test_dead_and_unread_channels_are_not_computed():
    first, second = torch.ones(8, 4, dtype=torch.bool), torch.ones(6, 8, 9, dtype=torch.bool)
    first[:3] = second[:, 6:] = False
    for padding, channels in [(0, 3), (1, 4)]:
        stages = [Stage(4, 8, square(1), "relu"), Stage(8, 6, square(3, 1, padding))]
        narrowed = narrow(stages, [Mask(first), Mask(second.flatten(1))])
        assert [own.mask.shape for own in narrowed] == [(channels, 4), (6, 9 * channels)]


def test_nan_and_infinity_come_out_where_torch_has_them():
    device, op, generator = open_device("cpu"), all_ops()["conv_chain"], torch.Generator().manual_seed(0)
    own = problem(
        [Stage(1, 4, square(1), "relu", square(3, 2, 1))], (9, 40), torch.float32, generator, density=1
    )
    plan = FAMILY.plan(own, CONFIG, device, kernel_for(device, FAMILY.source(own, CONFIG, device)))
    values, x, _ = op.sample(own, generator)
    x[0, 0, 3, 5], x[1, 0, 0, 39] = math.nan, math.inf
    (expected,) = op.reference(own, (values, x, None))
    torch.testing.assert_close(
        plan.run(nan_empty, plan.pack(values), x, None), expected.float(), equal_nan=True
    )
