"""Kinds of model that only onnxruntime runs, made by the tools that people make them with."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from tests.graph.exporting import export
from tests.graph.operator_cases import case, reals
from tests.graph.running import model_of, node

pytestmark = pytest.mark.extended

IMAGES = {"x": reals(2, 3, 8, 8)}


def assert_runs_as_in_onnxruntime(client, name, body, inputs):
    assert client.put_network(name, body)["runtime"] == "onnxruntime"
    wanted = onnxruntime.InferenceSession(body).run(None, inputs)
    for got, want in zip(client.forward(name, inputs).outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_a_dynamically_quantised_minilm(client):
    from huggingface_hub import hf_hub_download

    body = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")).read_bytes()
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 9))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert_runs_as_in_onnxruntime(client, "quantised-minilm", body, inputs)


def quantised(source, target):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([IMAGES])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, target, Calibration())


def optimised(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


@pytest.mark.parametrize("convert", [quantised, optimised])
def test_a_cnn_after_onnxruntimes_tools(client, tmp_path, convert):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)).eval()
    (tmp_path / "a.onnx").write_bytes(export(module, {"x": torch.tensor(IMAGES["x"])}, {0: "batch"}, 17, dynamo=False))
    convert(tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert_runs_as_in_onnxruntime(client, f"cnn-{convert.__name__}", (tmp_path / "b.onnx").read_bytes(), IMAGES)


def test_weights_of_4_bits(client):
    product = node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", K=32, N=2, bits=4, block_size=32)
    inputs, packed = {"x": reals(3, 32)}, np.arange(32, dtype=np.uint8).reshape(2, 1, 16)
    model = model_of([product], inputs, {"w": packed, "scales": reals(2)})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_runs_as_in_onnxruntime(client, "four-bits", model.SerializeToString(), inputs)


def test_an_audio_front_end(client):
    use = case("STFT", reals(1, 64, 1), 8, reals(16), opset=17)
    assert_runs_as_in_onnxruntime(client, "stft", use.model().SerializeToString(), use.inputs)


@pytest.mark.parametrize("kind", ["forest", "pipeline", "perceptron", "lightgbm"])
def test_a_scikit_learn_classifier_predicts_and_scores_as_there(cli, tmp_path, kind):
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, impute, linear_model, metrics, neural_network, pipeline, preprocessing

    from lossd import local

    rows, ids = datasets.load_iris(return_X_y=True)
    rows, names = rows.astype(np.float32), np.array(["setosa", "versicolor", "virginica"])
    classifier = {
        "forest": ensemble.RandomForestClassifier(20, max_depth=2, random_state=0),
        "pipeline": pipeline.make_pipeline(
            impute.SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "perceptron": neural_network.MLPClassifier([4], tol=0.01, learning_rate_init=0.03, random_state=0),
        "lightgbm": LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
    }[kind].fit(rows, names[ids])
    if kind == "lightgbm":
        exported = convert_lightgbm(classifier, initial_types=[("X", FloatTensorType([None, 4]))])
    else:
        exported = to_onnx(classifier, rows[:1])
    (tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    assert cli("network", "put", "iris", tmp_path / "model.onnx").status == 0
    with local.connect(None, None) as client:
        assert [each["classes"] for each in client.describe_network("iris")["outputs"].values()] == [list(names)] * 2
        labels, probabilities = client.forward("iris", {"X": rows}).outputs.values()
    np.testing.assert_array_equal(names[labels], classifier.predict(rows))
    np.testing.assert_allclose(probabilities, classifier.predict_proba(rows), atol=1e-5)

    lines = (json.dumps({"row": row, "kind": names[id]}) for row, id in zip(rows.tolist(), ids, strict=True))
    (tmp_path / "iris.jsonl").write_text("\n".join(lines))
    ran = cli("score", "log_loss", tmp_path / "iris.jsonl", "--network", "iris", "X=row", "y_true=kind", "--json")
    assert ran.status == 0, ran.err
    assert json.loads(ran.out)["loss"] == pytest.approx(metrics.log_loss(ids, classifier.predict_proba(rows)), rel=1e-4)
