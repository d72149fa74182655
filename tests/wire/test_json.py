import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossd.server.transport import bulk_json
from lossd_client.errors import InvalidError
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES
from lossd_client.wire.tensors import convert, read_tensor
from tests.wire.oracles import assert_bulk_json_is_strict
from tests.wire.strategies import arrays

NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-3, 3) | st.integers(-(2**65), 2**65)
ODDITIES = st.sampled_from([None, True, "NaN", "[", "ab", float("inf"), {}, {"a": 1, "b": 2}, [], [1], [[2], 3]])


@st.composite
def nearly_regular_lists(draw):
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    rows = []

    def build(sizes):
        rows.append(row := [build(sizes[1:]) if sizes[1:] else draw(NUMBERS) for _ in range(sizes[0])])
        return row

    whole = build(shape)
    row, other = draw(st.sampled_from(rows)), draw(st.sampled_from(rows))
    match draw(st.sampled_from(["nothing", "replace", "wrap", "move"])):
        case "replace":
            row[-1] = draw(ODDITIES)
        case "wrap":
            row[-1] = [row[-1]]
        case "move":  # ragged, with the count of elements unchanged
            other.append(json.loads(json.dumps(row.pop())))
    return shape, whole


@given(nearly_regular_lists(), st.sampled_from([None, "float64", "float16", "int64", "uint8", ["int64"]]))
def test_the_bulk_reader_agrees_with_the_strict_one(drawn, dtype):
    shape, data = drawn
    tensor = data if dtype is None else {"dtype": dtype, "shape": shape, "data": data}
    assert_bulk_json_is_strict(json.dumps({"inputs": {"x": tensor}}).encode())


@pytest.mark.parametrize(
    "tensor",
    [
        "[[1,2,3],[4],[5,6]]",
        "[[1,2],[[3],4]]",
        "[[1,2],[[3,4],[]]]",
        "[1,[2]]",
        "[[],[3]]",
        '[[1,2],"ab"]',
        '[[1,2],{"a":1,"b":2}]',
        "[1,true]",
        "[1e400]",
        "1e400",
        '[1],"x":[2]',
        '{"dtype":"int64","shape":[1],"data":[9223372036854775808]}',
        '{"dtype":"int64","shape":[2],"data":[9007199254740993,1.0]}',
    ],
)
def test_both_readers_refuse_what_simdjson_would_flatten_or_round(tensor):
    assert assert_bulk_json_is_strict(b'{"inputs":{"x":%b}}' % tensor.encode()) is None


def test_regular_tensors_take_the_bulk_path(monkeypatch):
    monkeypatch.delattr(json_form, "decode")
    typed = {"dtype": "int64", "shape": [1], "data": [2**53 + 1]}
    document = bulk_json.decode(json.dumps({"inputs": {"x": [[1, 2.5]], "y": typed}, "grad": ["x"]}).encode())
    assert document["inputs"]["x"].array.tolist() == [[1, 2.5]]
    assert read_tensor(document["inputs"]["y"], "y").tolist() == [2**53 + 1]
    assert document["grad"] == ["x"]


@pytest.mark.parametrize("decode", [bulk_json.decode, json_form.decode])
@given(array=arrays())
def test_a_tensor_survives_as_standard_json(decode, array):
    text = json_form.encode({"inputs": {"x": array}})
    written = json.loads(text, parse_constant=pytest.fail)["inputs"]["x"]
    assert None not in written["data"]
    assert (written["dtype"], written["shape"]) == (NAMES[array.dtype], list(array.shape))

    back = read_tensor(decode(text)["inputs"]["x"], "x")
    assert (back.dtype, back.shape) == (array.dtype, array.shape)
    with np.errstate(invalid="ignore"):
        known = ~np.isnan(array)
        assert np.array_equal(np.isnan(back), ~known)
    assert back[known].tobytes() == array[known].tobytes()


@given(arrays(), st.sampled_from([dtype for dtype in DTYPES.values() if dtype not in FLOATS]))
def test_a_conversion_to_whole_numbers_is_exact_or_refused(array, dtype):
    wanted = array.ravel().tolist()
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fits = all(low <= value <= high and value == int(value) for value in wanted)
    if fits and (array.dtype not in FLOATS or all(abs(value) < 2**53 for value in wanted)):
        assert convert(array, dtype, "x").ravel().tolist() == wanted
    else:
        with pytest.raises(InvalidError, match=r"^x"):
            convert(array, dtype, "x")


@pytest.mark.parametrize("source", sorted(FLOATS, key=str))
@pytest.mark.parametrize("target", sorted(FLOATS, key=str))
def test_every_float_type_converts_to_every_other(source, target):
    numbers = [1.5, -np.inf, 0.0]
    assert convert(np.array(numbers, source), target, "x").tolist() == numbers


@pytest.mark.parametrize("entry", ["[" * 100 + "]" * 100, "[" * 10 + "1" + "]" * 10, "[]", "{}"], ids=len)
def test_nesting_is_refused_before_its_lists_are_built(entry):
    text = f'{{"input": [{",".join([entry] * (4_000_000 // len(entry)))}]}}'.encode()
    tracemalloc.start()
    with pytest.raises(InvalidError, match="nested too deeply"):
        json_form.decode(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(text)


def test_many_non_finite_numbers_cost_little_more_than_their_text():
    array = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, 0.5]), (500, 1000)).T
    tracemalloc.start()
    fragment = json_form.numbers(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    text = json_form.encode([fragment])
    np.testing.assert_array_equal(np.array(json.loads(text)[0], object).astype(np.float32), array)
    assert peak < 3 * len(text)
