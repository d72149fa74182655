from uuid import uuid4

import pytest

from lossd.local import LocalClient


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    return LocalClient(store=str(tmp_path_factory.mktemp("ports")), device="cpu", on_warning=lambda _: None)


@pytest.fixture(scope="session")
def stored(local):
    """Stores a definition or a model, and gives a function that verifies a port's values against it."""

    def store(definition, weights=None):
        name = f"net-{uuid4().hex}"
        local.put_network(name, definition)
        if weights:
            local.set_weights(name, weights)

        def verify(inputs, outputs=None, grads=None, **options):
            candidate = {section: each for section, each in (("outputs", outputs), ("grads", grads)) if each}
            return local.verify_network(name, inputs, candidate=candidate, **options)

        verify.name = name
        return verify

    return store
