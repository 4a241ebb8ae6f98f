"""A signature passes each argument in its declared place, whatever the order in which they are given."""

import ctypes
import gc

import numpy as np
import pytest
import torch

from sparta_tune.kernels.cpu.signature import Signature

SIGNATURE = Signature("x starts:int32 scale:real", "rows size")


def test_arguments_go_by_name_and_arrays_take_their_dtype():
    calls = []
    call = SIGNATURE.bind(lambda *values: calls.append(values), size=7, starts=np.arange(6)[::2])
    gc.collect()
    call(rows=3, scale=0.5, x=1)
    ((x, starts, *others),) = calls
    assert (x, others, list((ctypes.c_int32 * 3).from_address(starts))) == (1, [0.5, 3, 7], [0, 2, 4])


def test_a_wrong_name_is_an_error():
    with pytest.raises(TypeError, match="columns"):
        SIGNATURE.bind(print, columns=1)


def test_a_launch_is_the_same_call_as_data():
    calls, x = [], torch.zeros(4)
    launch = SIGNATURE.bind(lambda *values: calls.append(values), size=7, starts=0).launch(
        rows=3, x=x, scale=0.5
    )
    assert list(launch.arguments) == list(SIGNATURE.kinds) and not calls
    launch.run()
    assert calls == [(x.data_ptr(), 0, 0.5, 3, 7)]
