"""Checking a port of a network from a test. `lossd.testing` exports these."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import torch

from lossd import local
from lossd_client import InvalidError, NetworkBuilder, NetworkVerdict, layer_values
from lossd_client.client import Methods
from lossd_client.hooks import OUTPUT, first_tensor

Network: TypeAlias = str | os.PathLike[str] | bytes | Mapping[str, Any] | NetworkBuilder


def verify_network(
    network: Network,
    inputs: Mapping[str, Any],
    *,
    candidate: Mapping[str, Mapping[str, Any]],
    weights: Mapping[str, Any] | None = None,
    **options: Any,
) -> NetworkVerdict:
    """`Client.verify_network`, whose `options` it takes.

    `network` is the path or the bytes of an ONNX model, or a definition with its `weights`. Or it is the name of a
    stored network, on the server at `LOSSD_URL` if that is set.
    """
    with _opened(network, weights) as (client, name):
        return client.verify_network(name, inputs, candidate=candidate, **options)


def assert_network(
    port: Callable[..., Any],
    network: Network,
    inputs: Mapping[str, Any],
    *,
    weights: Mapping[str, Any] | None = None,
    grad: bool = False,
    **options: Any,
) -> NetworkVerdict:
    """Run `port` on `inputs`, and fail with the first wrong layer and its cause unless it computes `network`.

    A torch module's layers are collected with hooks, and with `grad` its parameters' gradients are checked too. Any
    other function returns its output, or a dict of its layers' values. It gets `inputs` by keyword if it has arguments
    of their names, and otherwise in order.
    """
    __tracebackhide__ = True
    is_module = isinstance(port, torch.nn.Module)
    if grad and not is_module:
        raise InvalidError("grad needs a torch module; give other gradients to verify_network", "grad", "grad")
    if isinstance(port, torch.nn.Module):
        args, kwargs = _arguments(port.forward, {name: torch.as_tensor(each) for name, each in inputs.items()})
        results: list[Any] = []
        with torch.set_grad_enabled(grad), port.register_forward_hook(lambda *call: results.append(call[-1])):
            candidate = {"outputs": layer_values(port, *args, **kwargs)}
    else:
        args, kwargs = _arguments(port, inputs)
        result = port(*args, **kwargs)
        candidate = {"outputs": dict(result) if isinstance(result, Mapping) else {OUTPUT: result}}
    with _opened(network, weights) as (client, name):
        if grad and isinstance(port, torch.nn.Module):
            output, due = first_tensor(results[-1]), next(iter(client.describe_network(name)["outputs"]))
            # With ones, the gradients before a softmax or a norm are all 0.
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
            candidate["grads"], options["grad_outputs"] = _gradients(port, output, upstream), {due: upstream}
        verdict = client.verify_network(name, inputs, candidate=candidate, **options)
    if not verdict:
        raise AssertionError(f"{getattr(port, '__name__', type(port).__name__)} is not this network\n{verdict}")
    return verdict


def _arguments(function: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Copies, since a first layer may work in place."""
    copies = {name: each.clone() if isinstance(each, torch.Tensor) else deepcopy(each) for name, each in inputs.items()}
    return ([], copies) if copies.keys() <= inspect.signature(function).parameters.keys() else ([*copies.values()], {})


def _gradients(module: torch.nn.Module, output: torch.Tensor, upstream: torch.Tensor) -> dict[str, torch.Tensor]:
    parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
    grads = torch.autograd.grad(output, list(parameters.values()), upstream, materialize_grads=True)
    return dict(zip(parameters, grads, strict=True))


@contextmanager
def _opened(network: Network, weights: Mapping[str, Any] | None) -> Iterator[tuple[Methods, str]]:
    """A client, and the network's name there. A model or a definition goes into a store of its own."""
    if isinstance(network, str) and not network.lower().endswith(".onnx"):
        if weights is not None:
            raise InvalidError("a stored network has its own weights; leave out weights", "weights", "param")
        with local.connect(os.environ.get("LOSSD_URL") or None) as client:
            yield client, network
        return
    if isinstance(network, str | os.PathLike):
        from lossd.networks.onnx_import import read_model_file

        network = read_model_file(Path(network))
    with TemporaryDirectory() as folder:
        client = local.LocalClient(store=folder)
        client.put_network("network", network)
        if weights is not None:
            client.set_weights("network", weights)
        yield client, "network"
