"""Train LightGBM with lossd as its objective, and reach the model that its built-in objective gives.

Start a server, then: python examples/boost_with_lossd.py
"""

import os
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from sklearn.datasets import load_diabetes

from lossd_client import Client

POWER = 1.5


@dataclass
class TweedieObjective:
    lossd: Client

    def __call__(self, scores: Any, data: Any) -> tuple[Any, Any]:
        inputs = {"y_true": data.get_label(), "y_pred": scores}
        # A booster takes each row's own derivatives, which are those of the sum. Its loss is half the deviance.
        params = {"power": POWER, "log_input": True, "reduction": "sum"}
        result = self.lossd.compute(
            "tweedie_deviance", inputs, params, grad=["y_pred"], hessian=["y_pred"], grad_outputs={"loss": 0.5}
        )
        return result.grads["y_pred"], result.hessians["y_pred"]


def main() -> None:
    features, labels = load_diabetes(return_X_y=True)
    start = np.full(len(labels), np.log(labels.mean()))

    def scores(objective: Any) -> Any:
        settings = {"objective": objective, "tweedie_variance_power": POWER, "num_threads": 1, "verbose": -1}
        model = lightgbm.train(settings, lightgbm.Dataset(features, labels, init_score=start), num_boost_round=30)
        return start + model.predict(features, raw_score=True)

    with Client(os.environ.get("LOSSD_URL", "http://127.0.0.1:8000")) as lossd:
        ours, built_in = scores(TweedieObjective(lossd)), scores("tweedie")
    print(f"scores spread over {np.ptp(built_in):.2f}, and differ by at most {np.abs(ours - built_in).max():.0e}")
    np.testing.assert_allclose(ours, built_in, atol=1e-6)


if __name__ == "__main__":
    main()
