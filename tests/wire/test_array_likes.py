import array

import numpy as np
import pytest
import torch

from lossd_client.errors import DTypeError, InvalidError
from lossd_client.wire import json_form
from lossd_client.wire.tensors import read_tensor, values


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (range(1, 3), "float64"),
        ((np.float32(1), np.int8(2)), "float64"),
        (array.array("f", [1, 2]), "float32"),
        (memoryview(array.array("h", [1, 2])), "int16"),
        (np.array([1, 2], ">f4"), "float32"),
        (torch.tensor([1.0, 2.0], requires_grad=True), "float32"),
        (torch.tensor([1, 2], dtype=torch.bfloat16), "bfloat16"),
        (torch.tensor([-1j, -2j]).conj().imag, "float32"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_like_an_array_is_read(value, dtype):
    read = values(read_tensor(value, "x"))
    assert (read.tolist(), read.dtype.name) == ([1, 2], dtype)


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
        torch.ones(2).to(torch.float8_e5m2),
        np.array([1j]),
        np.array(["1"]),
        np.ma.masked_array([1.0, 2.0], [False, True]),
        {1, 2},
        b"12",
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_has_no_plain_numbers_is_refused(value):
    with pytest.raises(DTypeError, match=r"^x "):
        read_tensor(value, "inputs.x")


def test_an_option_that_json_cannot_hold_is_refused():
    with pytest.raises(InvalidError, match="complex128"):
        json_form.encode({"params": {"delta": np.array([1j])}})


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", ">u4"])
def test_wide_unsigned_labels_become_int64(dtype):
    top = min(np.iinfo(dtype).max, 2**63 - 1)
    read = read_tensor(np.array([0, top], dtype), "target")
    assert (read.dtype, read.tolist()) == (np.int64, [0, top])


def test_an_unsigned_label_never_wraps_around():
    with pytest.raises(ValueError, match=r"target\[1\] is 18446744073709551615, which does not fit int64"):
        read_tensor(np.array([0, 2**64 - 1], np.uint64), "target")
