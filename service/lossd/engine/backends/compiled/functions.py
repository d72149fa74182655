"""Elementary functions of float64 nodes, to within a rounding or two, with zeros, infinities and NaN as in torch.

The C library's take one number at a time. These are polynomials, which run on a whole vector.
"""

import math
from collections.abc import Sequence

from lossd.engine.backends.compiled.graph import Node, Operand, Type

_LN2, _LN2_REST = 0.6931471805599453, 2.3190468138462996e-17
_SMALLEST_NORMAL = 2.0**-1022
_WHOLE = 1.5 * 2.0**52  # adding this rounds a float to a whole number, which then stands in its lowest bits
_ONE_BITS, _ROOT_HALF_BITS = 0x3FF0000000000000, 0x3FE6A09E667F3BCD

# Chebyshev fits by mpmath.chebyfit, the constant term first.
# fmt: off
_EXP = (  # (exp(r) - 1 - r) / r^2, for |r| up to log(2) / 2
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062, 0.0013888888917213717,
    0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06, 2.7620088445409746e-07,
    2.510038549551032e-08,
)
_ATANH = (  # (2 atanh(s) - 2 s) / s^3 in powers of s^2, for |s| up to 3 - 2 sqrt(2)
    0.666666666666667, 0.39999999999899444, 0.2857142862600327, 0.22222211130259878, 0.18182889455674947,
    0.15331710618210773, 0.14616585424888623,
)
_ATAN = (  # (atan(t) - t) / t^3 in powers of t^2, for |t| up to tan(pi / 8)
    -0.3333333333333333, 0.19999999999995516, -0.14285714284665682, 0.11111111015187018, -0.0909090457530649,
    0.07692183125376892, -0.06664510525508936, 0.05858140904866328, -0.050854078345894844, 0.03923044778479309,
    -0.019175404711104935,
)
# fmt: on


def maximum(a: Node, b: Node) -> Node:
    return ((a > b) | a.is_nan()).choose(a, b)


def minimum(a: Node, b: Node) -> Node:
    return ((a < b) | a.is_nan()).choose(a, b)


def at_least(x: Node, least: Operand) -> Node:
    """NaN passes through `x`, but not through the bound."""
    return (x < least).choose(least, x)


def at_most(x: Node, most: Operand) -> Node:
    return (x > most).choose(most, x)


def sign(x: Node) -> Node:
    zero = x.graph.literal(0).to(x.type)
    return (x > 0).choose(1, (x < 0).choose(-1, zero))


def exp(x: Node) -> Node:
    excess, power, rest = _exp_parts(x)
    return (x < -746).choose(0, _fma(excess, power, power) * rest)


def expm1(x: Node) -> Node:
    excess, power, rest = _exp_parts(x)
    scale = power * rest
    return (x < -746).choose(-1, (x > 700).choose(exp(x), _fma(excess, scale, scale - 1)))


def log(x: Node) -> Node:
    tiny = x < _SMALLEST_NORMAL
    biased, mantissa = _split(tiny.choose(x * 2.0**54, x))
    return _log_of_parts(x, _as_float(biased) - tiny.choose(1023.0 + 54, 1023.0), mantissa - 1)


def log1p(x: Node) -> Node:
    rounded = x + 1
    biased, mantissa = _split(rounded)
    inverse_power = ((2046 - biased) << 52).reinterpreted()
    excess = (x < 2.0**53).choose(_fma(x, inverse_power, inverse_power - 1), mantissa - 1)
    return _log_of_parts(rounded, _as_float(biased) - 1023, excess)


def power(x: Node, exponent: float) -> Node:
    if exponent in (0, 1):
        return x if exponent else x.graph.literal(1)
    if exponent in (2, 3, 4):
        return power(x, exponent - 2) * (x * x)
    if exponent == 0.5:
        return x.to(Type.FLOAT).apply("sqrt")
    if exponent in (-0.5, -1, -2):
        return 1 / power(x, -exponent)
    x = x.to(Type.FLOAT)
    size = abs(x).equals(1).choose(1, exp(log(abs(x)) * x.graph.number(exponent)))
    if math.isfinite(exponent) and exponent % 1:
        return ((x < 0) & (x > -math.inf)).choose(math.nan, size)
    return size.apply("copysign", x) if exponent % 2 == 1 else size


def sigmoid(x: Node) -> Node:
    odds = exp(-abs(x))
    likelier = 1 / (odds + 1)
    return (x < 0).choose(odds * likelier, likelier)


def softplus(x: Node) -> Node:
    return at_least(x, 0) + log1p(exp(-abs(x)))


def logaddexp(a: Node, b: Node) -> Node:
    return maximum(a, b) + log1p(exp(-abs(a.equals(b).choose(0, a - b))))


def tanh(x: Node) -> Node:
    dip = expm1(abs(x) * -2)
    return (dip / (dip + 2)).apply("copysign", x)


def sinh(x: Node) -> Node:
    rise = expm1(abs(x))
    return ((rise + rise / (rise + 1)) * 0.5).apply("copysign", x).unless(abs(x) > 709)


def cosh(x: Node) -> Node:
    growth = exp(abs(x))
    return ((growth + 1 / growth) * 0.5).unless(abs(x) > 709)


def atanh(x: Node) -> Node:
    return (log1p(2 * abs(x) / (1 - abs(x))) * 0.5).apply("copysign", x)


def atan2(y: Node, x: Node) -> Node:
    steep = abs(y) > abs(x)
    short, long = steep.choose(abs(x), abs(y)), steep.choose(abs(y), abs(x))
    turned = short > long * math.tan(math.pi / 8)  # then it is measured from the diagonal
    t = turned.choose(short - long, short) / turned.choose(short + long, long.equals(0).choose(1, long))
    angle = _fma(t * t * t, _polynomial(t * t, _ATAN), t) + turned.choose(math.pi / 4, 0)
    angle = steep.choose(math.pi / 2 - angle, angle)
    angle = (x.reinterpreted() < 0).choose(math.pi - angle, angle)
    return angle.apply("copysign", y).unless(~(short + long < math.inf))


def exp2(x: Node) -> Node:
    """Exact for a whole number."""
    whole = at_most(at_least(x, -1100), 1100).apply("rint")
    half = (whole * 0.5).apply("rint")
    return exp((x - whole) * _LN2) * _power_of_two(half) * _power_of_two(whole - half)


def exponent(x: Node) -> Node:
    """As `frexp` gives it."""
    tiny = abs(x) < _SMALLEST_NORMAL
    biased = tiny.choose(abs(x) * 2.0**54, abs(x)).reinterpreted() >> 52
    return ((abs(x) > 0) & (abs(x) < math.inf)).choose(biased - tiny.choose(1022 + 54, 1022), 0)


def _exp_parts(x: Node) -> tuple[Node, Node, Node]:
    """exp(x) is 1 plus the first, times the others. It takes two powers of 2 to reach the ends of the range."""
    x = at_most((x < -746).choose(0, x), 710)  # a result that underflows would be slow to reach
    negative = x < 0
    offset = negative.choose(_WHOLE + 1023 + 64, _WHOLE + 1023 - 64)
    shifted = _fma(x, 1 / _LN2, offset)
    twos = shifted - offset
    r = _fma(twos, -_LN2_REST, _fma(twos, -_LN2, x))
    power = (shifted.reinterpreted() << 52).reinterpreted()
    return _fma(r * r, _polynomial(r, _EXP), r), power, negative.choose(2.0**-64, 2.0**64)


def _power_of_two(whole: Node) -> Node:
    return ((whole + (_WHOLE + 1023)).reinterpreted() << 52).reinterpreted()


def _split(x: Node) -> tuple[Node, Node]:
    """A positive float's exponent plus 1023, and its mantissa between sqrt(1/2) and sqrt(2)."""
    bits = x.reinterpreted() + (_ONE_BITS - _ROOT_HALF_BITS)
    return bits >> 52, ((bits & (2**52 - 1)) + _ROOT_HALF_BITS).reinterpreted()


def _as_float(small: Node) -> Node:
    """AVX2 has no instruction for this."""
    return (small | 0x4330000000000000).reinterpreted() - 2.0**52


def _log_of_parts(x: Node, twos: Node, excess: Node) -> Node:
    """log(x), where x is 2^twos (1 + excess)."""
    s = excess / (excess + 2)
    near_one = _fma(s, _fma(s * s, _polynomial(s * s, _ATANH), -excess), excess)
    special = (x < 0).choose(math.nan, x.equals(0).choose(-math.inf, x))
    return ((x > 0) & (x < math.inf)).choose(_fma(twos, _LN2, near_one), special)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The even and the odd powers are summed apart, so that the processor can work on both at once."""
    square, sums = x * x, []
    for half in (coefficients[1::2], coefficients[::2]):
        total = x.graph.literal(half[-1])
        for coefficient in half[-2::-1]:
            total = _fma(total, square, coefficient)
        sums.append(total)
    return _fma(sums[0], x, sums[1])


def _fma(a: Node, b: Operand, c: Operand) -> Node:
    """`a * b + c`, rounded once."""
    return a.apply("fma", b, c, at_least=Type.FLOAT)
