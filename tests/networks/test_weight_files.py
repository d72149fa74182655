"""Weights in files, on the client's side."""

import os
import pickle
import pickletools
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from lossd_client.errors import LossdError
from lossd_client.weight_files import read_weights, write_weights

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
WEIGHTS = {
    "odd bits": np.array([0x7FC00123, 0x80000000, 1, 0xFF800000], np.uint32).view(np.float32),
    "double": np.array([[0.1, 1e-310]]),
    "half": np.array([0.1], np.float16),
    "brain": np.array([0.1, 3], ml_dtypes.bfloat16),
    "count": np.array(7),
    "empty": np.zeros((0, 3), np.float32),
    "column-major": CUBE.T,
    "permuted": CUBE.transpose(1, 0, 2),
    "strided": CUBE[:, ::2],
}


def bits(weights):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in weights.items()}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "weights").write_bytes(content)
        return read_weights(tmp_path / "weights")

    return read


@pytest.mark.parametrize("name", ["w.safetensors", "w.pickle", "w.PKL", "w"])
def test_weights_come_back_bit_for_bit(tmp_path, name):
    write_weights(WEIGHTS, tmp_path / name)
    assert bits(read_weights(tmp_path / name)) == bits(WEIGHTS)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_other_programs_read_our_files(tmp_path):
    weights = {"a": CUBE.T, "b": np.array(7)}
    write_weights(weights, tmp_path / "w.safetensors")
    write_weights(weights, tmp_path / "w.pickle")
    assert bits(safetensors.numpy.load_file(tmp_path / "w.safetensors")) == bits(weights)
    assert bits(pickle.loads((tmp_path / "w.pickle").read_bytes())) == bits(weights)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_weights(WEIGHTS, tmp_path / "w.safetensors")
    with pytest.raises(KeyError):
        write_weights({"a": np.array([1j])}, tmp_path / "w.safetensors")
    assert bits(read_weights(tmp_path / "w.safetensors")) == bits(WEIGHTS)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("container", [dict, OrderedDict])
def test_every_pickle_protocol_is_read(read, protocol, container):
    assert bits(read(pickle.dumps(container(WEIGHTS), protocol))) == bits(WEIGHTS)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_big_endian_arrays_and_scalars_keep_their_values(read, protocol):
    found = read(pickle.dumps({"a": CUBE.astype(">f4"), "n": np.int64(3), "SINGA_VERSION": 2000}, protocol))
    assert bits(found) == bits({"a": CUBE, "n": np.array(3), "SINGA_VERSION": np.array(2000)})


def test_numpy_1_module_names_are_read(read):
    content = pickle.dumps(WEIGHTS, 2)
    assert b"numpy._core" in content
    assert bits(read(content.replace(b"numpy._core", b"numpy.core"))) == bits(WEIGHTS)


def test_python_2_strings_are_read_as_bytes(read):
    content = (
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x04\x00\x00\xc0\xbftbs."
    )
    assert "SHORT_BINSTRING" in {opcode.name for opcode, _, _ in pickletools.genops(content)}
    assert bits(read(content)) == bits({"w": np.array([-1.5], np.float32)})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pickle_runs_nothing(read, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(LossdError, match=r"mkdir, which is refused"):
        read(pickle.dumps({"w": MakesAFolder()}, protocol))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps([CUBE]), "no dict"),
        (pickle.dumps({1: CUBE}), "no dict"),
        (pickle.dumps({"w": [1.0]}), "w in the pickle is not an array"),
        (pickle.dumps({"w": {"nested": CUBE}}), "not an array"),
        (pickle.dumps({"w": np.array([{}], object)}), "dtype O8"),
        (pickle.dumps({"w": np.zeros(1, "f4,f4")}), "dtype V8"),
        (pickle.dumps({"w": CUBE})[:-30], "damaged"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "no dict"),  # a memo index of 2**31
        (b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little"), "damaged"),  # a bytearray of a terabyte
        (b"PK\x03\x04", "safetensors.torch.save_file"),
        (b"", "neither"),
    ],
    ids=range(11),
)
def test_anything_else_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(LossdError, match=cause):
        read(content)
