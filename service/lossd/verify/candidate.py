"""A request to `verify`: the numbers that another implementation gave, and the accuracy that they claim."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field
from torch import Tensor

from lossd.engine.call import Call, bind
from lossd.limits import Limits
from lossd.spec import InputWarning, Kind
from lossd.spec.declaration import Loss
from lossd.validation import Model, TensorField, parse, read_tensors
from lossd.verify import printing, tolerance
from lossd.verify.checks import check
from lossd.verify.printing import Printing
from lossd.verify.reference import RIGHT, Numbers, Precisions, Reference
from lossd.verify.tolerance import Expected
from lossd.verify.user_function import FunctionLoss
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

Decimals: TypeAlias = Annotated[int, Field(ge=0, le=300)]

# The request's field that asks for each section of derivatives, and what messages call one.
_DERIVATIVES = {"grads": ("grad", "gradient"), "hessians": ("hessian", "hessian")}
_MOST_EXCUSED = 0.01  # of the result, by a guess that the numbers were printed
_MOST_EXCUSED_IN_16_BITS, _USUAL_LOSS = 0.25, 0.1
_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]


class CandidateTensors(Model):
    """The numbers that another implementation gave. Their dtype is the precision that it claims."""

    outputs: dict[str, TensorField] | None = Field(None, description="By output name.")
    grads: dict[str, TensorField] | None = Field(None, description="By input name.")
    hessians: dict[str, TensorField] | None = Field(None, description="Diagonals, by input name.")


class PrintedDecimals(Model):
    decimals: Decimals | None = Field(None, description="The candidate was printed with this many decimals.")
    input_decimals: Decimals | None = Field(None, description="The float inputs were printed with this many.")


@dataclass(frozen=True)
class Candidate:
    call: Call  # asks for just the derivatives that the candidate holds
    tensors: Mapping[str, WireTensor]  # by dotted path
    printed: PrintedDecimals
    bare_inputs: Mapping[str, Array]
    untyped: bool  # no float type is declared anywhere in the request

    @property
    def bare(self) -> dict[str, Array]:
        return {path: tensor.array for path, tensor in self.tensors.items() if isinstance(tensor, UntypedTensor)}


class Assessment(NamedTuple):
    """A candidate beside the right numbers, under the reading of its digits that the verdict goes by."""

    reference: Reference
    expected: Expected
    got: Numbers
    warnings: tuple[InputWarning, ...] = ()
    doubtful: bool = False  # within tolerance, but only by an allowance that excuses too much

    def wrong(self) -> list[str]:
        precisions = self.reference.precisions
        return [path for path, got in self.got.items() if not check(self.expected, path, got, precisions[path])["ok"]]


def read(loss: Loss, document: Mapping[str, Any], limits: Limits, device: str) -> Candidate:
    request = read_tensors(document)
    tensors = _read_tensors(loss, request.pop("candidate", None))
    printed = parse(PrintedDecimals, {key: request.pop(key) for key in PrintedDecimals.model_fields if key in request})
    call = _bind(loss, request, tensors, limits, device)
    inputs = {name: request["inputs"][name] for name, array in call.inputs.items() if array.dtype in FLOATS}
    declared = [each for each in (*inputs.values(), *tensors.values()) if not isinstance(each, UntypedTensor)]
    typed = request.get("dtype") or any(each.dtype in FLOATS for each in declared) or call.output_dtype != _FLOAT64
    bare = {name: tensor.array for name, tensor in inputs.items() if isinstance(tensor, UntypedTensor)}
    return Candidate(call, tensors, printed, bare, not typed)


def _read_tensors(loss: Loss, candidate: object) -> dict[str, WireTensor]:
    if not isinstance(candidate, Mapping):
        message = 'candidate must be an object with your results, such as {"outputs": {"loss": 1.5}}'
        raise InvalidError(message, "candidate", "candidate")
    sections = tuple(CandidateTensors.model_fields)
    parsed = parse(CandidateTensors, read_tensors(candidate, sections, "candidate."), "candidate")
    for output in parsed.outputs or ():
        if output not in loss.outputs:
            message = f"{loss.name} has no output {clip(output)}; {suggest(output, loss.outputs)}"
            raise InvalidError(message, f"candidate.outputs.{output}", "candidate")
    given = {
        f"{section}.{name}": tensor for section, named in vars(parsed).items() for name, tensor in (named or {}).items()
    }
    if not given:
        raise InvalidError("candidate has nothing to check; give it outputs, grads or both", "candidate", "candidate")
    for path, tensor in given.items():
        if tensor is None:
            raise DTypeError(f'candidate.{clip(path)} is null; send NaN as the string "NaN"', f"candidate.{path}")
        if values(tensor).dtype not in FLOATS:
            message = f"candidate.{clip(path)} is {NAMES[values(tensor).dtype]}, but must be of a float type"
            raise DTypeError(message, f"candidate.{path}")
    return given


def _bind(loss: Loss, request: Document, tensors: Mapping[str, WireTensor], limits: Limits, device: str) -> Call:
    # Binding the request as it stands refuses a bad `grad`, even one that the candidate leaves unanswered.
    asked = bind(loss, request, limits, device) if request.get("grad") or request.get("hessian") else None
    held = {
        field: [path.removeprefix(f"{section}.") for path in tensors if path.startswith(f"{section}.")]
        for section, (field, _) in _DERIVATIVES.items()
    }
    try:
        call = bind(loss, request | held | ({} if any(held.values()) else {"grad_outputs": None}), limits, device)
    except InvalidError as error:
        if error.field in held:
            raise InvalidError(str(error), f"candidate.{error.field}s", "candidate") from None
        raise
    for field, noun in _DERIVATIVES.values():
        wanted = [
            name for name in getattr(asked, field, ()) if request[field] is not True or not call.roles[name].frozen
        ]
        if unchecked := [name for name in wanted if name not in held[field]]:
            message = f"the candidate has no {noun} for {', '.join(unchecked)}, so that was not checked"
            call.warnings.append(InputWarning("unchecked", message))
    return call


def assess(candidate: Candidate, limits: Limits) -> Assessment:
    """Take the numbers as they stand and, if that leaves some wrong, as the rounded prints that they may be."""
    widened = candidate.untyped and printing.is_widened_float32(candidate.bare)
    own, inputs = _stated_rounding(candidate)
    stated = _assessment(candidate, limits, widened, own, inputs)
    if widened:
        message = "no dtype is declared and the candidate's numbers are all float32 values, so it is held to float32"
        stated = stated._replace(warnings=(InputWarning("assumed-float32", message),))
    if not (needed := stated.wrong()):
        return stated if own or inputs else _doubted_if_far_off(stated)

    guessed_own, guessed_inputs = _guessed_rounding(candidate)
    short = candidate.untyped and bool(own or guessed_own) and printing.may_be_printed_float32(candidate.bare)
    if not (guessed_own or guessed_inputs or short):
        return stated
    guessed = _assessment(candidate, limits, widened or short, own | guessed_own, inputs | guessed_inputs)
    excused = [path for path in needed if path not in guessed.wrong()]
    if not excused:
        return guessed._replace(warnings=stated.warnings)
    doubtful = any(_excuses_much(path, stated.expected, guessed.expected) for path in excused)
    message = (
        f"rounded printing could account for over {_MOST_EXCUSED:.0%} of the result; "
        "say how many decimals were printed with decimals or input_decimals, or send more digits"
        if doubtful
        else "the numbers look like a rounded print, so they are checked only to the digits shown"
    )
    return guessed._replace(warnings=(*stated.warnings, InputWarning("printed-digits", message)), doubtful=doubtful)


def _doubted_if_far_off(passed: Assessment) -> Assessment:
    """Where a user's function jumps, as at `x == x.max()`, one rounding can move it so far that anything would pass."""
    path = f"outputs.{passed.reference.loss.outputs[0]}"
    if not isinstance(passed.reference.loss, FunctionLoss) or path not in passed.got:
        return passed
    want = passed.expected.want[path].nan_to_num(0, 0, 0)
    error = (passed.got[path].nan_to_num(0, 0, 0) - want).abs()
    most = _MOST_EXCUSED if passed.reference.precisions[path].itemsize > 2 else _MOST_EXCUSED_IN_16_BITS
    # Near 0 a right loss is all rounding error, so its size counts as at least a usual one's.
    if not error.numel() or error.max() <= most * want.abs().max().clamp(min=_USUAL_LOSS):
        return passed
    message = f"the loss is over {most:.0%} off, but on this input one rounding can move the reference as far"
    return passed._replace(warnings=(*passed.warnings, InputWarning("ill-conditioned", message)), doubtful=True)


def print_errors(candidate: Candidate, limits: Limits) -> Mapping[str, Tensor | float]:
    """By path, the most that printing can account for, if all that may be a rounded print is one."""
    own, inputs = (
        each | guess for each, guess in zip(_stated_rounding(candidate), _guessed_rounding(candidate), strict=True)
    )
    reference = _reference(candidate, limits, _precisions(candidate, False), own, inputs)
    return tolerance.print_errors(reference, RIGHT, reference.numbers(RIGHT))


def _stated_rounding(candidate: Candidate) -> tuple[dict[str, Array], dict[str, Array]]:
    call, printed = candidate.call, candidate.printed
    own, inputs = {}, {}
    if printed.decimals is not None:
        own = {path: printing.half_unit(values(each), printed.decimals) for path, each in candidate.tensors.items()}
    if printed.input_decimals is not None:
        inputs = {
            name: printing.half_unit(array, printed.input_decimals)
            for name, array in call.inputs.items()
            # Labels and signs that happen to be floats print exactly.
            if array.dtype in FLOATS and (call.roles[name].kind is Kind.PREDICTION or (array != np.round(array)).any())
        }
    return own, {name: half for name, half in inputs.items() if call.roles[name].kind is not Kind.KEY}


def _guessed_rounding(candidate: Candidate) -> tuple[dict[str, Array], dict[str, Array]]:
    own = printing.guess_candidate(candidate.bare) if candidate.printed.decimals is None else {}
    inputs = {
        name: half
        for name, array in (candidate.bare_inputs if candidate.printed.input_decimals is None else {}).items()
        if candidate.call.roles[name].kind is not Kind.KEY and (half := printing.guess_input(array)) is not None
    }
    return own, inputs


def _assessment(
    candidate: Candidate, limits: Limits, float32: bool, own: Mapping[str, Array], inputs: Mapping[str, Array]
) -> Assessment:
    precisions = _precisions(candidate, float32)
    reference = _reference(candidate, limits, precisions, own, inputs)
    got = {
        path: reference.widened(values(tensor) if path in own else _as_claimed(values(tensor), precisions[path]))
        for path, tensor in candidate.tensors.items()
    }
    expected = tolerance.expected(reference)
    if not any(tensor.numel() for tensor in (*got.values(), *expected.want.values())):
        raise InvalidError("candidate has nothing to check: its tensors are empty", "candidate", "candidate")
    return Assessment(reference, expected.tightened(got), got)


def _reference(
    candidate: Candidate, limits: Limits, precisions: Precisions, own: Mapping[str, Array], inputs: Mapping[str, Array]
) -> Reference:
    reference = Reference(candidate.call, precisions, limits)
    reference.printing = Printing(
        *({key: reference.widened(half) for key, half in each.items()} for each in (own, inputs))
    )
    return reference


def _precisions(candidate: Candidate, float32: bool) -> Precisions:
    def of_bare(path: str) -> np.dtype[Any]:
        call = candidate.call
        return _FLOAT32 if float32 else call.output_dtype if path.startswith("outputs.") else call.dtype

    return {
        path: of_bare(path) if isinstance(tensor, UntypedTensor) else tensor.dtype
        for path, tensor in candidate.tensors.items()
    }


def _as_claimed(array: Array, dtype: np.dtype[Any]) -> Array:
    """Bare numbers are decimals that stand for the nearest number of the call's type, unless they overflow it."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        nearest = array.astype(dtype).astype(np.float64)
    return np.where(np.isfinite(nearest), nearest, array)


def _excuses_much(path: str, stated: Expected, guessed: Expected) -> bool:
    size = guessed.want[path].nan_to_num(0, 0, 0).abs().max()
    return bool((guessed.allowed[path] - stated.allowed[path]).max() > _MOST_EXCUSED * size)
