"""W1 to W4: lossd beside plain FastAPI, the floors and, with --peers, the model servers. Every answer is checked.

python -m benchmarks.serving [--peers] [--work W1,W3] [--rounds 9] [--save results.json]
"""

import argparse
import json
import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks import bodies, load
from benchmarks.peers.computation import check, compute, inputs, small_network
from benchmarks.rounds import Probe, interleaved, report, speed_up
from benchmarks.targets import FASTAPI, FLOORS, LOSSD, PEERS, ROOT, Running, running
from lossd_client import Client

OTHER_LOSSES = ("mse_loss", "binary_cross_entropy_with_logits")


def latency(server: Running, request: load.Request, want: dict[str, torch.Tensor] | None, times: int) -> Probe:
    def probe() -> float:
        seconds, reply = load.post(server.port, request, times)
        if want:
            check(bodies.answer(bytes(reply)), want)
        return statistics.median(seconds) * 1e3

    return probe


def own_client(server: Running, workload: str, loss: str, stack: ExitStack) -> Probe:
    command = [server.target.python(), "-m", "benchmarks.peers.clients", server.target.kind, workload, loss]
    child = subprocess.Popen(
        command, cwd=ROOT, env=server.variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    stack.enter_context(child)

    def probe() -> float:
        assert child.stdout
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline()) * 1e3

    return probe


def probe_for(server: Running, column: str, stack: ExitStack) -> Probe | None:
    kind, (workload, _, variant) = server.target.kind, column.partition(" ")
    loss = variant if variant in OTHER_LOSSES else "cross_entropy"
    if variant in (*OTHER_LOSSES, "network") and kind not in ("lossd", "fastapi"):
        return None
    if variant == "network":
        return network_probe(server)
    if kind == "tcp":
        body = bodies.request(kind, "W3").body
        back = {"W3": 8, "W4": len(body)}.get(workload)
        return (lambda: statistics.median(load.raw_exchanges(server.port, body, back, 3)) * 1e3) if back else None
    if workload == "W4" or (workload == "W3" and kind == "mlserver"):
        return None if kind == "asgi" else own_client(server, workload, loss, stack)
    request = bodies.request(kind, workload, loss)
    if variant == "req/s":
        return lambda: load.requests_a_second(server.port, request)
    want = None if kind == "asgi" else compute(*inputs(workload, loss), workload == "W2", loss)
    return latency(server, request, want, 200 if workload == "W1" else 3)


def network_probe(server: Running) -> Probe:
    """W2's JSON through a two-layer network, to its loss."""
    network, (features, labels) = small_network(), inputs("W2")
    request = load.Request("/network", bodies.request("fastapi", "W2").body)
    if server.target.kind == "lossd":
        layers = [
            {"name": "0", "type": "dense", "units": 64},
            {"name": "1", "type": "activation"},
            {"name": "2", "type": "dense", "units": features.shape[1]},
        ]
        with Client(f"http://127.0.0.1:{server.port}") as client:
            definition = {
                "inputs": {"x": {"shape": [features.shape[1]]}},
                "layers": layers,
                "loss": {"name": "cross_entropy"},
            }
            client.put_network("small", definition)
            client.set_weights("small", network.state_dict())
        document = {"inputs": {"x": features.tolist()}, "targets": {"target": labels.tolist()}}
        request = load.Request("/v1/networks/small/evaluate", json.dumps(document).encode())
    return latency(server, request, compute(network(features), labels, grad=False), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", action="store_true", help="also Triton, mosec and MLServer, installed under .peers/")
    parser.add_argument("--work", default="W1,W2,W3,W4")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    targets = {"lossd": LOSSD, "FastAPI": FASTAPI, "FastAPI, tuned": FASTAPI.tuned()}
    targets |= (PEERS if options.peers else {}) | FLOORS
    columns = ["W1 req/s", "W1", "W2", "W3", "W4", "W2 network", *(f"W4 {loss}" for loss in OTHER_LOSSES)]
    results = {}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running(target)) for name, target in targets.items()}
        for server in servers.values():
            bodies.wait_for_answer(server, settle=server.target is LOSSD)
        for column in (column for column in columns if column[:2] in options.work):
            with ExitStack() as clients:
                probes = {
                    name: probe for name, server in servers.items() if (probe := probe_for(server, column, clients))
                }
                bodies.compile_kernels(probes["lossd"])
                results[column] = interleaved(probes, options.rounds)
            report(column, results[column])
            rivals = [name for name in results[column] if name != "lossd" and name not in FLOORS]
            lead, best = min((speed_up(column, results[column], name), name) for name in rivals)
            print(f"  lossd is {lead:.2f}x as fast as the best of the other servers, {best}")
    if options.save:
        options.save.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
