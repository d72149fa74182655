"""The kinds of step, by torch's names."""

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
SUMS = ("sum", "mean")
ALONG_AN_AXIS = (
    *SUMS,
    *("prod", "amax", "amin", "max", "min", "var", "std", "cumsum", "norm", "vector_norm", "normalize"),
    *("logsumexp", "softmax", "log_softmax"),
)
GUARDS = ("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "nan_to_num", "relu", "abs", "maximum")
TAKE_NUMBERS = (*SYMBOLS, *COMPARISONS, *GUARDS, "norm", "vector_norm", "normalize")
COPYING = ("clone", "contiguous")
# These only move numbers about, so an edit to the result is one to the step before.
REARRANGING = (
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", *COPYING),
    *("to", "double", "float", "type_as", "T", "mT", "t", "transpose", "permute", "setitem"),
)
