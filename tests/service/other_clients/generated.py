"""The README's request, through the package that openapi-python-client makes of openapi.json."""

import json
import sys

from generated_client import Client, models
from generated_client.api.losses import compute
from generated_client.api.plain_losses import compute_cross_entropy

client, inputs = Client(sys.argv[1]), {"input": [[0, 50], [0, -150]], "target": [0, 1]}
typed = models.CrossEntropyRequest(
    inputs=models.CrossEntropyInputs(input_=inputs["input"], target=[0, 1]), grad=["input"]
)
by_name = models.LossRequest.from_dict({"inputs": inputs, "grad": ["input"]})
replies = (
    compute_cross_entropy.sync(client=client, body=typed),
    compute.sync("cross_entropy", client=client, body=by_name),
)
print(json.dumps([[reply.outputs["loss"].data[0], reply.grads["input"].data] for reply in replies]))
