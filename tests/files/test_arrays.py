import numpy as np
import pytest
from safetensors.numpy import save_file

from lossd.files import Column, blocks, read_argument, read_blocks
from lossd_client import InvalidError, LossdError

MATRIX = np.arange(30, dtype=np.float32).reshape(10, 3)
SAVERS = {
    "a.npy": lambda path, array: np.save(path, array),
    "a.npz": lambda path, array: np.savez(path, x=array),
    "packed.npz": lambda path, array: np.savez_compressed(path, x=array),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ROWS", 4)


def streamed(path, column):
    return np.concatenate([block.tensors["x"] for block in read_blocks(path, {"x": column})])


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("array", [MATRIX, np.asfortranarray(MATRIX), MATRIX.astype(">f8"), MATRIX.astype(np.uint32)])
def test_every_layout_gives_the_same_numbers(tmp_path, name, array):
    SAVERS[name](tmp_path / name, array)
    np.testing.assert_array_equal(read_argument("x", str(tmp_path / name)), MATRIX)
    np.testing.assert_array_equal(streamed(tmp_path / name, Column()), MATRIX)


def test_safetensors_keep_their_type(tmp_path):
    save_file({"x": MATRIX.astype(np.float16), "y": np.ones(2)}, tmp_path / "a.safetensors")
    np.testing.assert_array_equal(streamed(tmp_path / "a.safetensors", Column("x")), MATRIX.astype("f2"), strict=True)
    with pytest.raises(InvalidError, match="holds 2 arrays, so name one"):
        read_argument("x", str(tmp_path / "a.safetensors"))


def test_fields_of_records_are_columns(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1.5, 2, b"dog"), (3, 4, b"cat")], "f8,f8,S3"))
    assert streamed(tmp_path / "a.npy", Column("f1,f0")).tolist() == [[2, 1.5], [4, 3]]
    assert streamed(tmp_path / "a.npy", Column("f2", ("cat", "dog"))).tolist() == [1, 0]


def test_text_is_tidied(tmp_path):
    np.save(tmp_path / "a.npy", np.array(["b", "a ", "a"]))
    [block] = read_blocks(tmp_path / "a.npy", {"x": Column(as_text=True)})
    assert block.texts["x"].to_pylist() == ["b", "a", "a"]


def test_a_scalar_is_a_tensor_but_has_no_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.float32(2))
    assert read_argument("x", str(tmp_path / "a.npy")).shape == ()
    with pytest.raises(InvalidError, match="one entry for each row"):
        streamed(tmp_path / "a.npy", Column())


def test_nan_names_its_row(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.where(MATRIX == 19, np.nan, MATRIX))
    with pytest.raises(InvalidError, match=r"a\.npz, row 7, column x: 'nan' is not a number"):
        streamed(tmp_path / "a.npz", Column("x"))


@pytest.mark.parametrize("name", SAVERS)
def test_objects_are_never_unpickled(tmp_path, name):
    SAVERS[name](tmp_path / name, np.array([{}, None]))
    with pytest.raises(LossdError, match="never unpickled"):
        read_argument("x", str(tmp_path / name))


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_short(tmp_path, name):
    SAVERS[name](tmp_path / name, MATRIX)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(InvalidError, match="damaged or cut short"):
        streamed(tmp_path / name, Column())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "a.npz", x=MATRIX)
    np.testing.assert_array_equal(read_argument("x", "~/a.npz:x"), MATRIX)
