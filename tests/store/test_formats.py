"""Stores that earlier releases wrote still open, and give torch's numbers."""

import shutil
from pathlib import Path

import pytest
import torch

from lossd.limits import Limits
from lossd.networks import Networks
from lossd.store import open_store
from lossd_client.errors import NotFoundError
from tests.store.sample_store import DEFINITION, IMAGES, ONE_STEP, classifier, projection


@pytest.fixture(params=["format-1"])
def networks(request, tmp_path):
    copy = shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "store")
    return Networks(open_store(str(copy), Limits()), Limits(), "cpu")


def assert_gives(networks, name, version, model):
    (output,) = networks.forward(name, {"inputs": {"x": IMAGES.numpy()}}, version).run()["outputs"].values()
    torch.testing.assert_close(torch.tensor(output), model(IMAGES), rtol=1e-4, atol=1e-4)


def test_every_version_gives_what_torch_does(networks):
    assert [each["name"] for each in networks.listing()["networks"]] == ["Classifier", "projection"]
    assert_gives(networks, "Classifier", 2, classifier(steps=0))
    assert_gives(networks, "Classifier", 3, classifier(steps=2))
    assert_gives(networks, "projection", 2, projection)


def test_training_goes_on_with_the_stored_loss_and_optimizer_state(networks):
    assert networks.train("Classifier", {**ONE_STEP, "base_version": 3}).run()["version"] == 4
    assert_gives(networks, "Classifier", 4, classifier(steps=3))


def test_tombstones_keep_their_numbers(networks):
    for name in ("Classifier", "projection"):
        with pytest.raises(NotFoundError, match="was removed"):
            networks.describe(name, 1)
    assert networks.put("deleted", DEFINITION).run()["version"] == 2
