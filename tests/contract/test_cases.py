"""Every recorded and every hard case, over HTTP in both formats."""

import numpy as np
import pytest

from tests.contract import raw
from tests.losses.test_cases import cases


@pytest.mark.parametrize(("name", "case"), list(cases()))
def test_both_formats_give_the_expected_numbers(http, device, name, case):
    request = case["request"] | {"device": device}
    arrays = {key: raw.array(each) if isinstance(each, dict) else each for key, each in request["inputs"].items()}
    for result in (raw.as_json(http, name, **request), raw.as_binary(http, name, **request | {"inputs": arrays})):
        for section, tensors in case["expect"].items():
            for key, tensor in tensors.items():
                got, want = getattr(result, section)[key].astype(np.float64), raw.array(tensor | {"dtype": "float64"})
                np.testing.assert_allclose(got, want, case["rtol"], case["atol"], err_msg=key, strict=True)
