import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from lossd.files import Column, cells, read_argument, read_blocks
from lossd_client import InvalidError
from lossd_client.wire.tensors import values

CLEAN = "region,pred,price\nnorth,1.5,2\nsouth,-0.25,1200.75\nnorth,3,4\n"
NUMBERS = [[1.5, 2], [-0.25, 1200.75], [3, 4]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def save(tmp_path):
    def write(content, name="t.csv"):
        path = tmp_path / name
        if isinstance(content, dict):
            pyarrow.parquet.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read(spec):
    return values(read_argument("x", str(spec))).tolist()


def streamed(path, column, **options):
    """The readable rows' values, and the numbers of the other rows."""
    good, bad = [], []
    for block in read_blocks(path, {"x": column}, **options):
        if column.as_text:
            codes, names = cells.distinct(block.texts["x"])
            good += [names[code] for code in codes]
        else:
            good += [row.tolist() for row in values(block.tensors["x"])[~block.bad]]
        bad += (np.flatnonzero(block.bad) + block.first_row).tolist()
    return good, bad


SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "quoted decimal commas": 'region,pred,price\nnorth,"1,5",2\nsouth,"-0,25","1200,75"\nnorth,3,4\n',
    "header case": CLEAN.replace("pred,price", "PRED, Price "),
    "title": "Prices, as predicted\n\n" + CLEAN,
    "padded title": "Prices;;\n;;\n" + GERMAN,
    "title that names a column": "price\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "true minus": CLEAN.replace("-", "\u2212"),
    "comment sign": CLEAN.replace("south", "#N/A"),
    "line break in a cell": CLEAN.replace("south", '"far\n""south"", really"'),
    "pandas index": ",region,pred,price\n0,north,1.5,2\n1,south,-0.25,1200.75\n2,north,3,4\n",
    "a group named average": CLEAN.replace("north", "average"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(save, text):
    assert read(f"{save(text)}:pred,price") == NUMBERS


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("t.csv", "1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("t.csv", "a;b\n1,5;2\n3;4\n", [[1.5, 2], [3, 4]]),
        ("t.csv", "y\n1\n0.5\n", [1, 0.5]),
        ("t.csv", "# exported today\n# by us\ny\n1\n0.5\n", [1, 0.5]),
        ("t.csv", 'y\n"[1, 2]"\n"[3, -inf]"\n', [[1, 2], [3, -np.inf]]),
        ("t.txt", "1.5e+00 2.0e+00\n3.0e+00 4.0e+00\n", [[1.5, 2], [3, 4]]),
        ("t.csv", "1.5e+00 2.0e+00\n3.0e+00 4.0e+00\n", [[1.5, 2], [3, 4]]),
        ("T.CSV.GZ", gzip.compress(b"1\n2\n"), [1, 2]),
        ("t.json", "[[1, 2]]", [[1, 2]]),
        ("it's [1] *.csv", "1\n2\n", [1, 2]),
    ],
)
def test_a_whole_file(save, name, text, expected):
    assert read(save(text, name)) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (CLEAN.replace("-0.25", ""), "t.csv, row 2, column pred: the cell is empty"),
        (CLEAN.replace("-0.25", "#N/A"), "row 2, column pred: '#N/A' is not a number"),
        (CLEAN.replace("-0.25", "1_0"), "row 2, column pred: '1_0' is not a number"),
        (CLEAN.replace("-0.25", "1e999"), "row 2, column pred: '1e999' is not a number"),
        (CLEAN.replace("1200.75", '"1,200"'), "row 2, column price: .* no thousands separator"),
        (GERMAN.replace("1200,75", "1.200"), "row 2, column price: .* decimal comma"),
        (CLEAN + "east,1,2,3\n", "row 4: it has more fields"),
        (CLEAN + "east,1\n", "row 4: it has fewer fields"),
        (CLEAN + "Total,4.25,1206.75\n", "row 4: it looks like a row of totals"),
        (CLEAN.replace("south", '"south'), "row 2: a quote opens a cell that swallows the rows after it"),
        (CLEAN.replace("price", "prices"), "no column price; did you mean prices"),
        (CLEAN.replace("region", "pred"), "2 columns named pred"),
        (CLEAN.replace("south", "s\u00fcd").encode("cp1252"), "not UTF-8"),
        ("", "is empty"),
        ("pred,price\n", "has no rows"),
    ],
)
def test_a_flaw_is_named(save, text, complaint):
    with pytest.raises(InvalidError, match=complaint):
        read(f"{save(text)}:pred,price")


def test_a_first_cell_that_failed_is_no_header(save):
    with pytest.raises(InvalidError, match=r"row 1, .* is not a number"):
        read(save("#DIV/0!\n1\n2\n"))


def test_late_rows_are_read_like_early_ones(save):
    lines = [f'"{"row" * 150}\n{place}",{place}' + "," * (place % 7 == 0) for place in range(6000)]
    lines[5000], lines[5500] = "x,0.7", "x,oops"
    good, bad = streamed(save("\n".join(["note,y", *lines])), Column("y"), skip_bad=True)
    assert bad == [5501]
    assert good == [0.7 if place == 5000 else place for place in range(6000) if place != 5500]


def test_numbered_columns_go_by_their_numbers(save):
    assert read(f"{save('p2,p0,p1,q3' + chr(10) + '2,0,1,3')}:p*") == [[0, 1, 2]]


def test_names_are_matched_whatever_their_case_unless_it_matters(save):
    path = save("label\nCat\n dog \nit's\n")
    assert streamed(path, Column("label", ("dog", "cat", "it's"))) == ([1, 0, 2], [])
    assert streamed(path, Column("label", ("dog", "cat", "CAT")), skip_bad=True) == ([0], [1, 3])


def test_a_list_of_names_needs_no_header(save):
    assert streamed(save("cat\ndog\n", "t.txt"), Column(None, ("dog", "cat"))) == ([1, 0], [])


def test_groups_that_look_the_same_are_one(save):
    path = save("g,y\nNew York,1\n New\u00a0York ,1\nZu\u0308rich,1\n")
    assert streamed(path, Column("g", as_text=True))[0] == ["New York", "New York", "Z\u00fcrich"]


def test_json_lines(save):
    records = [{"x": [1, 2], "y": 0}, {"y": 1, "x": [3.5, 4]}, {"y": 1}, {"x": [1], "y": 0}, {"x": [5, None]}]
    path = save("\n".join(map(json.dumps, records)) + "\n\nnot json\n", "t.jsonl")
    assert streamed(path, Column("x"), skip_bad=True) == ([[1, 2], [3.5, 4]], [3, 4, 5, 6])
    with pytest.raises(InvalidError, match="row 3, column x: the cell is empty"):
        streamed(path, Column("x"))


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float16(), 2), pa.list_(pa.uint16())]
)
def test_parquet_lists(save, kind):
    column = pa.array([[1, 2], [3, 4]]).cast(kind)
    assert read(f"{save({'x': column}, 't.parquet')}:x") == [[1, 2], [3, 4]]


def test_parquet_holes(save):
    table = {
        "flat": [1.0, None, float("nan"), 4.0],
        "nested": [[[1.0], [2.0]], [[3.0], [4.0]], [[5.0]], [[6.0], [None]]],
        "flag": [True, False, None, True],
    }
    path = save(table, "t.parquet")
    assert streamed(path, Column("flat"), skip_bad=True) == ([1, 4], [2, 3])
    assert streamed(path, Column("nested"), skip_bad=True) == ([[[1], [2]], [[3], [4]]], [3, 4])
    assert streamed(path, Column("flag"), skip_bad=True) == ([True, False, True], [3])


def test_parquet_columns_that_differ_in_case(save):
    assert read(f"{save({'y': [1.0], 'Y': [2.0]}, 't.parquet')}:Y") == [2]


@pytest.mark.parametrize("name", ["t.parquet", "t.npy", "t.npz", "t.safetensors", "t.csv.gz", "t.jsonl", "t.xlsx"])
def test_a_file_that_is_not_what_it_says(save, name):
    with pytest.raises(InvalidError, match=name):
        read(save("neither this nor that", name))
