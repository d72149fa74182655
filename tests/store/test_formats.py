"""Stores that earlier releases wrote still open, and give torch's numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lossd.limits import Limits
from lossd.networks import Networks
from lossd.store import open_store
from lossd_client.errors import NotFoundError, StorageError
from lossd_client.wire.tensors import read_tensor
from tests.store.sample_store import DEFINITION, IMAGES, ONE_STEP, classifier, projection


@pytest.fixture(params=["format-1"])
def networks(request, tmp_path):
    copy = shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "store")
    return Networks(open_store(str(copy), Limits()), Limits(), "cpu")


def assert_gives(networks, name, version, model):
    (output,) = networks.forward(name, {"inputs": {"x": IMAGES.numpy()}}, version).run()["outputs"].values()
    torch.testing.assert_close(torch.tensor(output), model(IMAGES), rtol=1e-4, atol=1e-4)


def holds(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_every_version_answers_as_the_release_that_wrote_it_did(networks, tmp_path):
    replies = json.loads((tmp_path / "store/replies.json").read_text())
    assert {each["name"] for each in networks.listing()["networks"]} == {"Classifier", "frozen", "half", "projection"}
    assert len(replies) == 6
    for reply in replies:
        name, version = reply["description"]["name"], reply["description"]["version"]
        assert holds(networks.describe(name, version) | networks.history(name), reply["description"])
        weights = {key: read_tensor(tensor, key) for key, tensor in reply["weights"].items()}
        np.testing.assert_equal(networks.weights(name, version)["weights"], weights)
        outputs = networks.forward(name, {"inputs": ONE_STEP["inputs"]}, version).run()["outputs"]
        for key, tensor in reply["outputs"].items():
            want, tolerance = read_tensor(tensor, key), 0.05 if name == "half" else 1e-5
            assert outputs[key].dtype == want.dtype
            np.testing.assert_allclose(outputs[key].astype(float), want.astype(float), tolerance, tolerance)


def test_a_newest_record_that_was_seen_is_missed_even_without_markers(networks, tmp_path):
    networks.describe("Classifier")
    (tmp_path / "store/networks/!classifier/versions/0000000003.json").unlink()
    with pytest.raises(StorageError, match="version 3 of Classifier is damaged"):
        networks.describe("Classifier")


def test_every_version_gives_what_torch_does(networks):
    assert_gives(networks, "Classifier", 2, classifier(steps=0))
    assert_gives(networks, "Classifier", 3, classifier(steps=2))
    assert_gives(networks, "projection", 2, projection)


def test_training_goes_on_with_the_stored_loss_and_optimizer_state(networks):
    assert networks.train("Classifier", {**ONE_STEP, "base_version": 3}).run()["version"] == 4
    assert_gives(networks, "Classifier", 4, classifier(steps=3))
    before = networks.evaluate("half", {key: ONE_STEP[key] for key in ("inputs", "targets")} | {"training": True}).run()
    losses = networks.train("half", {**ONE_STEP, "epochs": 3}).run()["losses"]
    assert losses[-1] < losses[0] == pytest.approx(float(before["outputs"]["loss"]), rel=0.05)


def test_tombstones_keep_their_numbers(networks):
    for name in ("Classifier", "projection"):
        with pytest.raises(NotFoundError, match="was removed"):
            networks.describe(name, 1)
    assert networks.put("deleted", DEFINITION).run()["version"] == 2
