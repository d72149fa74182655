import numpy as np
import pytest
import safetensors as library
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

from lossd.devices import to_torch
from lossd_client.errors import InvalidError
from lossd_client.wire import binary_form
from lossd_client.wire import safetensors as ours
from lossd_client.wire.dtypes import SAFETENSORS_CODES
from lossd_client.wire.tensors import UntypedTensor
from tests.wire.oracles import assert_safetensors_is_the_librarys
from tests.wire.strategies import arrays

TENSORS = st.dictionaries(st.sampled_from(["x", "", "dense.weight", 'é"\\']), arrays(), max_size=3)


def exactly(tensors):
    return {name: (SAFETENSORS_CODES[array.dtype], array.shape, array.tobytes()) for name, array in tensors.items()}


@given(TENSORS)
def test_the_library_reads_what_we_write(tensors):
    read = library.deserialize(b"".join(ours.encode(tensors, {"note": "é"})))
    assert {name: (each["dtype"], tuple(each["shape"]), each["data"]) for name, each in read} == exactly(tensors)


@given(TENSORS)
def test_we_read_what_the_library_writes(tensors):
    file = safetensors.torch.save({name: to_torch(array).clone() for name, array in tensors.items()}, {"note": "é"})
    read, metadata = ours.decode(file)
    assert (exactly(read), metadata) == (exactly(tensors), {"note": "é"})


@given(TENSORS, st.data())
def test_a_damaged_file_is_refused_or_read_as_the_library_reads_it(tensors, data):
    file = bytearray(b"".join(ours.encode(tensors)))
    digits = [index for index, byte in enumerate(file) if byte in b"0123456789"]
    start = data.draw(st.sampled_from([0, len(file) - 1, *digits]))
    file[start : start + 1] = data.draw(st.sampled_from([b"", b"0", b"1", b"4", b"8", b"-", b"\0\0"]))
    assert_safetensors_is_the_librarys(bytes(file))


def test_tensors_are_copied_neither_way():
    array = np.arange(6.0)
    parts = ours.encode({"x": array})
    assert np.shares_memory(np.frombuffer(parts[1]), array)
    file = np.frombuffer(b"".join(parts), np.uint8).copy()
    assert np.shares_memory(ours.decode(file.data)[0]["x"], file)


def test_a_document_survives_with_its_tensors_under_dotted_paths():
    document = {
        "inputs": {"input": np.float32([1, 2]), "target": UntypedTensor(np.array([0.0, 1.0]))},
        "candidate": {"grads": {"dense.weight": np.float16(3)[None]}},
        "params": {"delta": 2},
    }
    file = b"".join(binary_form.encode(document))
    assert dict(library.deserialize(file)).keys() == {"inputs.input", "inputs.target", "candidate.grads.dense.weight"}
    back = binary_form.decode(file)
    assert exactly(back["candidate"]["grads"]) == exactly(document["candidate"]["grads"])
    assert back["inputs"]["input"].dtype == np.float32
    assert back["inputs"]["target"].array.tolist() == [0, 1]
    assert back["params"] == {"delta": 2}


def test_a_tensor_under_both_of_its_names_is_refused():
    with pytest.raises(InvalidError, match="twice"):
        binary_form.decode(b"".join(ours.encode({"inputs.x": np.zeros(1), "x": np.ones(1)})))
