"""The node cases that the onnx package ships: each one made of our operators passes, or is refused for a reason."""

import re
import warnings
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from lossd.devices import to_numpy
from lossd.networks.onnx_import.nodes import SUPPORTED
from lossd_client.errors import LossdError
from tests.graph.running import Imported

# What the graph leaves to onnxruntime.
REFUSALS = {
    "element types": r"element type (u?int(2|4)|uint(16|32|64)|float[468]e|string)",
    "sequences and optionals": "is not a tensor",
    "Attention's extras": r"\(Attention\): (it has \d|its attribute (softcap|\w+window))",
    "dilated AveragePool": r"\(AveragePool\): its attribute dilations",
    "further outputs": r"\((BatchNormalization|MaxPool)\): it has \d outputs",
    "Dropout switched by an input": r"\(Dropout\) takes its mode",
    "integer pools and products": r"\((MaxPool|Gemm|MatMul|Einsum)\): its input \w+ is u?int",
    "Pad that crops more than there is": r"\(Pad\): its pads .* leave nothing",
    "Resize's rarer modes": r"\(Resize\): (ONNX and torch disagree|.* (tf_crop_and_resize|antialias|keep_aspect))",
    "scatters that average or have no axis": r"\(Scatter\w+\): (its attribute reduction is mean|its indices .* 0\])",
}


def array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case):
    imported = Imported(case.model)
    for given, wanted in case.data_sets:
        inputs = {declared.name: array(value) for declared, value in zip(case.model.graph.input, given, strict=True)}
        outputs = imported.run(inputs).outputs.values()
        if re.match(r"test_logsoftmax_small.*_expanded", case.name):
            # These spell out log(sum(exp)), which cannot give the digits that they expect of it, in any runtime.
            wanted = ReferenceEvaluator(case.model).run(None, inputs)
        for got, want in zip(map(to_numpy, outputs), map(array, wanted), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
            # The cases' own tolerance is less than one step of a 16-bit float; allow two.
            rtol = max(case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(want.dtype.name, 0))
            # This one spells out 1 + erf(x), which cancels and so magnifies the last bit of erf.
            atol = 1e-6 if re.match(r"test_geglu.*_expanded", case.name) else case.atol
            if "float" in want.dtype.name:
                np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(got, want, case.name)


@pytest.mark.extended
def test_no_node_case_gets_a_wrong_answer():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    outcomes, proven, faults = Counter(), set(), []
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node}
        if not operators <= SUPPORTED:
            continue
        try:
            check(case)
        except LossdError as error:
            reasons = [reason for reason, pattern in REFUSALS.items() if re.search(pattern, str(error))]
            outcomes.update(reasons[:1])
            faults += [] if reasons else [f"{case.name}: {error}"]
        except AssertionError as error:
            faults.append(f"{case.name}: {error}")
        else:
            outcomes["passed"] += 1
            proven |= operators
    print(len(SUPPORTED), "operators:", dict(outcomes))
    assert not faults, "\n".join(faults)
    # Their cases have sequences as outputs, so test_operators.py covers these two.
    assert SUPPORTED - proven == {"SequenceAt", "SplitToSequence"}
