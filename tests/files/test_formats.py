"""Files as other programs write them."""

import io
import json
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from lossd.files import Column, read_argument, read_arguments, read_blocks
from lossd_client import InvalidError, LossdError
from lossd_client.wire.tensors import values

PAIRS = [[2, 1], [5, 2]]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    with open(name, "w", newline="") as file:  # noqa: PTH123
        file.write(text)


def read(spec):
    return values(read_argument("x", spec)).tolist()


SPACED = {
    "R": '"pred" "y"\n"1" 2 1\n"2" 5 2\n',
    "R with tabs": '"pred"\t"y"\n"1"\t2\t1\n"2"\t5\t2\n',
    "R with named rows": '"pred" "y"\n"Mazda RX4" 2 1\n"Valiant" 5 2\n',
    "R without quotes": "pred y\n1 2 1\n2 5 2\n",
    "R's write.csv": '"","pred","y"\n"1",2,1\n"2",5,2\n',
    "numpy": "# pred y\n2.0e+00 1.0e+00\n5.0e+00 2.0e+00\n",
    "numpy with commas": "# pred,y\n2.0,1.0\n5.0,2.0\n",
    "aligned": "  pred     y\n     2     1\n     5.0   2  \n",
    "pandas' to_string": "   pred  y\n0     2  1\n1     5  2",
    "pandas' to_csv": ",pred,y\n7,2,1\n3,5,2\n",
}


@pytest.mark.parametrize("text", SPACED.values(), ids=SPACED)
@pytest.mark.parametrize("columns", [":pred,y", ""])
def test_row_names_and_comment_signs_are_no_data(text, columns):
    write("a.txt", text)
    assert read(f"a.txt{columns}") == PAIRS


def test_a_number_sign_may_head_a_column():
    write("a.txt", "# pred y\n1 2 1\n2 5 2\n")
    assert read("a.txt:pred,y") == PAIRS


@pytest.mark.parametrize(
    ("text", "spec", "complaint"),
    [
        ("pred,y\n2,5,1\n5,5,2\n", "a.csv:pred,y", "row 1: it has more fields"),
        ("name,pred,y\na,2,1,9\nb,5,2,9\n", "a.csv:pred,y", "row 1: it has more fields"),
        ("4,5\n3,1\n1,2\n5,5\n", "a.csv:1,2", "line 3 has the columns asked for, but line 1 holds numbers"),
        ("z_0,z_2,z_3\n3,0,0\n", "a.csv:z_*", "the column z_1 is missing"),
        ("z_2,z_3\n3,0\n", "a.csv:z_*", "the column z_1 is missing"),
        ("z_0,z_1,z_01\n3,0,0\n", "a.csv:z_*", "z_1 and z_01 have the same number"),
        ("z_0,z_1,z_1\n3,0,0\n", "a.csv:z_*", "2 columns named z_1"),
        ("z0,z1,z10,z2\n3,0,0,1\n", "a.csv", "z10 and z2 are out of order"),
        ("id,pred\n7,0.5\n", "a.csv", "id looks like an index"),
        ("Unnamed: 0,pred\n7,0.5\n", "a.csv", "looks like an index"),
        ("0,0.5\n1,0.25\n2,0.75\n", "a.csv", "first column counts the rows"),
        ('token\tpred\ty\n"\t2\t1\nhi\t9\t1\n"\t5\t2\n', "a.csv:pred,y", "row 1: a quote opens a cell that swallows"),
        ('pred\ty\ttoken\n2\t1\ta\n9\t1\t"\n5\t2\tb\n', "a.csv:pred,y", "row 2: a quote opens a cell that swallows"),
        ('z\n"[0. 1. ... 8. 9.]"\n', "a.csv:z", "cut short"),
        ('z\n"[[1 2] [3 4]]"\n"[[1 2] 3 4]"\n', "a.csv:z", "row 2, column z: .* not a list of 2 x 2"),
    ],
)
def test_what_may_not_be_data_is_refused(text, spec, complaint):
    write("a.csv", text)
    with pytest.raises(InvalidError, match=complaint):
        read(spec)


def test_a_text_of_several_lines_is_one_cell():
    write("a.csv", 'text,pred,y\n"Well, 1, maybe\nor, not, so",2,1\nb,5,2\n')
    assert read("a.csv:pred,y") == PAIRS


@pytest.mark.parametrize("predictions", ["0\n2\n1\n", "0\n0.9\n1e-05\n", "0,1\n0.5,2\n1,3\n"])
def test_a_first_row_of_zero_is_data_only_if_another_input_shows_it(predictions):
    write("p.csv", predictions)
    write("y.csv", "0\n1\n1\n")
    assert values(read_arguments({"input": "[1, 2, 3]", "target": "y.csv"})["target"]).tolist() == [0, 1, 1]
    assert read("y.csv:0") == [1, 1]
    with pytest.raises(InvalidError, match="may be pandas' header"):
        read_arguments({"input": "p.csv", "target": "y.csv", "weight": "[1, 2]"})


def test_two_files_with_their_columns_in_different_orders():
    write("p.csv", "p_cat,p_dog\n0.9,0.1\n")
    write("y.csv", "dog,cat\n0,1\n")
    assert read_arguments({"input": "p.csv", "target": "y.csv:cat,dog"})
    with pytest.raises(InvalidError, match="input has the columns p_cat, p_dog, but target has dog, cat"):
        read_arguments({"input": "p.csv", "target": "y.csv"})


@pytest.mark.parametrize(
    ("last", "totals"),
    [
        ("average,1,5", []),
        ("Total,1,5", []),
        ("c,7,3", []),
        ("All,7,3", [3]),
        ("mean,3.5,1.5", [3]),
        ("Grand Total:,7,3\nAverage,3.50,1.50", [3, 4]),
        ("Subtotal,7,3\nc,1,1\nd,1,2\nSubtotal,2,3\nTotal,9,6", [3, 6, 7]),
        ("average,3.5,1.5\nc,1,1", []),
        ("mean,3.5,1.5\nstd,2.12,0.71", [3, 4]),
        ("median,3.5,1.5\nmax,5,2", []),
        ("c,1,1\nAverage,2.67,1.33", [4]),
        pytest.param("all,1,1\n" * 300 + "All,307,303", [303], id="a word that is also data"),
    ],
)
def test_a_row_of_totals_has_their_label_and_their_numbers(tmp_path, last, totals):
    write("a.csv", f"name,pred,y\na,2,1\nb,5,2\n{last}\n")
    [block] = read_blocks(tmp_path / "a.csv", {"x": Column("pred"), "y": Column("y")}, skip_bad=True)
    assert (np.flatnonzero(block.bad) + 1).tolist() == totals


@pytest.mark.parametrize("shape", [(3,), (40,), (2, 3), (2, 2, 2)])
@pytest.mark.parametrize("spell", [str, lambda x: str(x.tolist()), lambda x: json.dumps(x.tolist(), indent=1)])
def test_printed_arrays(shape, spell):
    rows = np.random.default_rng(0).integers(-999, 999, (3, *shape)) * np.array([1, 0.25, 2.0**-2 * 1e-6]).reshape(
        3, *[1] * len(shape)
    )
    write("a.csv", "z\n" + "".join(f'"{spell(row)}"\n' for row in rows))
    np.testing.assert_allclose(read("a.csv:z"), rows, rtol=1e-12)


def test_a_row_longer_than_the_first_blocks():
    write("a.csv", "note,y\n" + "a,1\n" * 300_000 + "b" * (3 << 20) + ",2\nc,3\n")
    assert read("a.csv:y") == [1] * 300_000 + [2, 3]


@pytest.mark.parametrize("save", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_what_arrow_declares(save):
    def column(array, spec="x", **metadata):
        name = "a.parquet" if save is pyarrow.parquet.write_table else "a.feather"
        save(pa.table({"x": array, "at": [7, 3]}, metadata=metadata), name)
        return read(f"{name}:{spec}" if spec else name)

    assert column([2.0, 5.0], None, pandas=json.dumps({"index_columns": ["at"]})) == [2, 5]
    assert column([{"out": {"pred": 2}}, {"out": {"pred": 5}}], "x.out.pred") == [2, 5]
    assert column(pa.array(["2", "5"]).dictionary_encode()) == [2, 5]
    if save is pyarrow.feather.write_feather:  # as polars writes a categorical
        assert column(pa.DictionaryArray.from_arrays([1, 0], pa.array(["5", "2"], pa.string_view()))) == [2, 5]
    assert column(pa.array(["0.1", "5"]).cast(pa.decimal128(5, 2))) == [0.1, 5]
    for tensor in (np.arange(24.0).reshape(2, 3, 4), np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1)):
        assert column(pa.FixedShapeTensorArray.from_numpy_ndarray(tensor)) == tensor.tolist()
    with pytest.raises(InvalidError, match="permuted axes"):
        column(pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3, 4)).transpose(0, 2, 3, 1)))
    with pytest.raises(LossdError, match=r"holds duration.* in one unit"):
        column(pa.array([60, 1], pa.duration("s")))


def test_an_arrow_stream():
    table = pa.table({"pred": [2, 5], "y": [1, 2]})
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    assert read("a.arrow") == PAIRS


def test_a_parquet_footer_that_counts_no_rows(tmp_path):
    pyarrow.parquet.write_table(pa.table({"x": [1.0, 2.0, 3.0]}), "a.parquet")
    whole = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "a.parquet").write_bytes(whole.replace(b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c"))  # Thrift's num_rows
    assert pyarrow.parquet.read_metadata("a.parquet").num_rows == 0
    assert read("a.parquet") == [1, 2, 3]


def test_a_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    for row in (["Prices"], [], ["pred", "y", "note"], [2, "1"], [], [5.0, 2, "a, b"]):
        (workbook["data"] if "data" in workbook else workbook.create_sheet("data")).append(row)
    workbook.save("a.xlsx")
    assert read("a.xlsx:pred,y") == PAIRS
    workbook.copy_worksheet(workbook["data"])
    workbook.save("a.xlsx")
    with pytest.raises(InvalidError, match="could both be meant"):
        read("a.xlsx:pred,y")


@pytest.mark.parametrize(
    "text",
    [
        '{"pred": [2, 5], "y": [1, 2], "model": "m"}',
        '[{"pred": 2, "y": 1},\n{"pred": 5, "y": 2}]',
        '{"pred": {"0": 2, "1": 5}, "y": {"0": 1, "1": 2}}',
        '{"pred": {"dtype": "float32", "shape": [2], "data": [2, 5]}, "y": [1, 2]}',
        '{"pred": {"b": 2, "a": 5}, "y": {"a": 2, "b": 1}}',
        '{"model": "m", "results": [{"pred": 2, "y": 1}, {"pred": 5, "y": 2}]}',
        '{"pred": 2, "y": 1}\n{"pred": 5, "y": 2}\n',
    ],
)
def test_a_json_document(text):
    write("a.json", text)
    assert read("a.json:pred,y") == PAIRS


@pytest.mark.parametrize("orient", ["columns", "records", "split", "table", "index"])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_json_from_pandas(orient, name):
    pd.DataFrame(PAIRS, [7, 3], ["pred", "y"]).to_json(name, orient=orient)
    assert read(f"{name}:pred,y") == PAIRS
    assert read(f"{name}:pred") == [2, 5]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv.zst", "pred,y\n2,1\n5,2\n"), ("a.jsonl.zst", '{"pred":2,"y":1}\n{"pred":5,"y":2}\n')]
)
def test_zstandard(name, text):
    with pa.output_stream(name) as file:
        file.write(text.encode())
    assert read(name) == PAIRS


def test_a_sheet_with_merged_cells_and_a_note():
    index = pd.MultiIndex.from_tuples([(2, "mon"), (2, "tue"), (5, "mon")], names=["shop", "day"])
    with pd.ExcelWriter("a.xlsx", engine="openpyxl") as writer:
        pd.DataFrame({"y": [1, 2, 3]}, index).to_excel(writer, startrow=1, startcol=2)
        writer.book.active["H4"] = "check this"
    assert read("a.xlsx:shop,y") == [[2, 1], [2, 2], [5, 3]]


def test_a_formula_that_was_never_calculated():
    pd.DataFrame({"y": [1, "=A2*2"]}).to_excel("a.xlsx", index=False, engine="openpyxl")
    with pytest.raises(InvalidError, match=r"row 2, column y: .* never calculated"):
        read("a.xlsx:y")


def test_json_keys_nested_or_alike():
    write("a.jsonl", '{"out": {"pred": 2}, "y": 1, "Y": 7, "a.b": 0}\n{"Y": 8, "y": 2, "a.b": 1, "out": {"pred": 5}}\n')
    assert read("a.jsonl:out.pred,y,Y,a.b") == [[2, 1, 7, 0], [5, 2, 8, 1]]


@pytest.mark.parametrize("text", ["pred,y\n2,1\n5,2\n", "2 1\n5 2\n", '{"pred": 2, "y": 1}\n{"pred": 5, "y": 2}\n'])
def test_standard_input(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert read("-") == read("-") == PAIRS
