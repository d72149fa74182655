import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from onnx import TensorProto, helper, numpy_helper


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def score(cli):
    """The JSON result of `lossd score`. Its first argument is split at spaces."""

    def run(words, *more):
        ran = cli("score", *words.split(), *more, "--json")
        assert ran.status == 0, ran.err
        return json.loads(ran.out)

    return run


@pytest.fixture
def refusal(cli):
    def run(words, *more):
        ran = cli("score", *words.split(), *more)
        assert (ran.status, ran.out) == (2, "")
        return ran.err

    return run


@pytest.fixture
def save():
    """Writes columns in the format that the name ends in. A matrix becomes a column of lists."""

    def write(name, rows=slice(None), **columns):
        path, arrays = Path(name), {key: np.asarray(column)[rows] for key, column in columns.items()}
        lists = {key: array.tolist() for key, array in arrays.items()}
        records = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pa.table(lists), path)
        elif path.suffix == ".npz":
            np.savez(path, **arrays)
        elif path.suffix == ".jsonl":
            path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        else:
            lines = [lists, *(record.values() for record in records)]
            separator = "\t" if path.suffix == ".tsv" else ","
            path.write_text("".join(separator.join(f'"{cell}"' for cell in line) + "\n" for line in lines))

    return write


@pytest.fixture
def put_onnx(cli):
    """Stores a graph. Each input is a name, an element type and a shape."""

    def put(name, nodes, inputs, weights=(), outputs=("y",)):
        graph = helper.make_graph(
            nodes,
            "g",
            [helper.make_tensor_value_info(*each) for each in inputs],
            [helper.make_tensor_value_info(each, TensorProto.FLOAT, None) for each in outputs],
            [numpy_helper.from_array(array, key) for key, array in dict(weights).items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
        Path("m.onnx").write_bytes(model.SerializeToString())
        ran = cli("network", "put", name, "m.onnx")
        assert ran.status == 0, ran.err

    return put


@pytest.fixture
def prices():
    random = np.random.default_rng(0)
    price = random.normal(300, 60, 500)
    return {
        "pred": price + random.standard_t(3, 500) * 10,
        "price": price,
        "w": random.uniform(0, 2, 500),
        "region": random.choice(["north", "south", "east"], 500),
    }


@pytest.fixture
def pets():
    random = np.random.default_rng(1)
    label = random.integers(0, 3, 200)
    logits = random.normal(size=(200, 3)) + 6 * np.eye(3)[label]
    return {"logits": logits, "label": label, "animal": np.array(["cat", "dog", "bird"])[label]}
