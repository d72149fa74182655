"""Every loss either scores its example's rows to the mean that it computes on them all at once, or is refused."""

import json

import numpy as np
import pytest

import lossd
from lossd.engine.call import bind
from lossd.engine.catalogue import example, losses
from lossd.limits import default_limits


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name, loss in losses().items() if loss.outputs[0] == "loss"])
def test_rows_one_by_one_give_the_whole(cli, name):
    request = example(losses()[name])
    call = bind(losses()[name], request, default_limits())
    whole = lossd.compute(name, request["inputs"], request["params"])
    axes = call.layout.row_axes or dict.fromkeys(call.inputs, 0)
    words = [f"--param={key}={json.dumps(value)}" for key, value in request["params"].items() if value != "none"]
    for key, array in call.inputs.items():
        by_row = key in axes and array.ndim > 0
        np.save(f"{key}.npy", np.moveaxis(array, axes[key], 0) if by_row else array)
        words.append(f"{key}={key}.npy" if by_row else f"--constant={key}={key}.npy")
    ran = cli("score", name, *words, "--batch-size=1", "--json")
    if whole.totals is None or not call.layout.row_axes:
        assert (ran.status, "has no totals by row" in ran.err) == (2, True)
    else:
        assert ran.status == 0, ran.err
        assert json.loads(ran.out)["loss"] == pytest.approx(np.mean(whole.loss), rel=1e-5)
