"""Train a conv net on the server, an epoch a call, with no torch on this side.

Start a server, then: python examples/digits_from_scratch.py
"""

import os

from digits import network, training_and_held_out

from lossd_client import Client

NAME = "digits-from-scratch"


def main() -> None:
    (images, labels), (held_images, held_labels) = training_and_held_out()
    with Client(os.environ.get("LOSSD_URL", "http://127.0.0.1:8000")) as lossd:
        version = lossd.put_network(NAME, network())["version"]
        for epoch in range(1, 9):
            trained = lossd.train(
                NAME,
                {"image": images},
                {"target": labels},
                optimizer={"name": "adamw", "lr": 0.003},
                batch_size=64,
                shuffle=True,
                base_version=version,
            )
            version = trained.version
            accuracy = lossd.evaluate(NAME, {"image": held_images}, {"target": held_labels}).metrics["accuracy"]
            print(f"epoch {epoch}: training loss {trained.losses.mean():.4f}, held-out accuracy {accuracy:.2%}")
        removed = lossd.prune(NAME, keep=1)
    print(f"kept version {version} and pruned {len(removed)} older ones")
    if accuracy <= 0.95:
        raise SystemExit("the held-out accuracy should be over 95%")


if __name__ == "__main__":
    main()
