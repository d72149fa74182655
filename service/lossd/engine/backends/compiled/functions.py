"""Elementary functions of float64 nodes, to within a rounding or two, with zeros, infinities and NaN as in torch.

The C library's take one number at a time. These are polynomials, which run on a whole vector.
"""

import math
from collections.abc import Sequence

from lossd.engine.backends.compiled.graph import Operand, Scalar, Type

_LN2, _LN2_REST = 0.6931471805599453, 2.3190468138462996e-17
_SMALLEST_NORMAL, _LARGEST_LOG = 2.0**-1022, 708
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


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return ((a > b) | a.is_nan()).choose(a, b)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return ((a < b) | a.is_nan()).choose(a, b)


def at_least(x: Scalar, least: Operand) -> Scalar:
    """NaN passes through `x`, but not through the bound."""
    return (x < least).choose(least, x)


def at_most(x: Scalar, most: Operand) -> Scalar:
    return (x > most).choose(most, x)


def sign(x: Scalar) -> Scalar:
    zero = x.graph.literal(0).to(x.type)
    return (x > 0).choose(1, (x < 0).choose(-1, zero))


def exp(x: Scalar) -> Scalar:
    excess, twos, scale = _exp_parts(x)
    extreme = (x < -746).choose(0, (x > 710).choose(math.inf, _ldexp(excess + 1, twos)))
    return (abs(x) > _LARGEST_LOG).rarely(extreme, _fma(excess, scale, scale))


def expm1(x: Scalar) -> Scalar:
    excess, twos, scale = _exp_parts(x)
    extreme = (x < 0).choose(-1, (x > 710).choose(math.inf, _ldexp(excess + 1, twos)))
    return (abs(x) > _LARGEST_LOG).rarely(extreme, _fma(excess, scale, scale - 1))


def log(x: Scalar) -> Scalar:
    bits = _centred_bits(x)
    mantissa = ((bits & (2**52 - 1)) + _ROOT_HALF_BITS).reinterpreted()
    return _with_special_logs(x, _log_of_parts(_twos(bits), mantissa - 1))


def log1p(x: Scalar) -> Scalar:
    bits = _centred_bits(x + 1)
    inverse_scale = (2 * _ONE_BITS - (bits & -(2**52))).reinterpreted()
    return _with_special_logs(x + 1, _log_of_parts(_twos(bits), _fma(x, inverse_scale, inverse_scale - 1)))


def power(x: Scalar, exponent: float) -> Scalar:
    if exponent in (0, 1):
        return x if exponent else x.graph.literal(1)
    if exponent in (2, 2.5, 3, 4):
        return power(x, exponent - 2) * (x * x)
    if exponent == 0.5:
        return x.to(Type.FLOAT).apply("sqrt")
    if exponent == 1.5:
        return x * power(x, 0.5)
    if exponent in (-0.5, -1, -1.5, -2):
        return 1 / power(x, -exponent)
    x = x.to(Type.FLOAT)
    size = abs(x).equals(1).choose(1, exp(log(abs(x)) * x.graph.number(exponent)))
    if math.isfinite(exponent) and exponent % 1:
        return ((x < 0) & (x > -math.inf)).choose(math.nan, size)
    return size.apply("copysign", x) if exponent % 2 == 1 else size


def sigmoid(x: Scalar) -> Scalar:
    odds = exp(-abs(x))
    likelier = 1 / (odds + 1)
    return (x < 0).choose(odds * likelier, likelier)


def softplus(x: Scalar) -> Scalar:
    return at_least(x, 0) + _log1p_of_fraction(exp(-abs(x)))


def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    return maximum(a, b) + _log1p_of_fraction(exp(-abs(a.equals(b).choose(0, a - b))))


def tanh(x: Scalar) -> Scalar:
    halved = x.op == "div" and x.args[1].is_literal(2)  # then it shares its exponential with a sigmoid
    dip = expm1(-abs(x.args[0]) if halved else abs(x) * -2)
    return (dip / (dip + 2)).apply("copysign", x)


def sinh(x: Scalar) -> Scalar:
    rise = expm1(abs(x))
    return _half_exp_if_large(abs(x), (rise + rise / (rise + 1)) * 0.5).apply("copysign", x)


def cosh(x: Scalar) -> Scalar:
    growth = exp(abs(x))
    return _half_exp_if_large(abs(x), (growth + 1 / growth) * 0.5)


def atanh(x: Scalar) -> Scalar:
    return (log1p(2 * abs(x) / (1 - abs(x))) * 0.5).apply("copysign", x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    steep = abs(y) > abs(x)
    short, long = steep.choose(abs(x), abs(y)), steep.choose(abs(y), abs(x))
    turned = short > long * math.tan(math.pi / 8)  # then it is measured from the diagonal
    t = turned.choose(short - long, short) / turned.choose(short + long, long.equals(0).choose(1, long))
    angle = _fma(t * t * t, _polynomial(t * t, _ATAN), t) + turned.choose(math.pi / 4, 0)
    angle = steep.choose(math.pi / 2 - angle, angle)
    angle = (x.reinterpreted() < 0).choose(math.pi - angle, angle)
    return angle.apply("copysign", y).unless(~(short + long < math.inf))


def exp2(x: Scalar) -> Scalar:
    """Exact for a whole number."""
    whole = at_most(at_least(x, -1100), 1100).apply("rint")
    return _ldexp(exp((x - whole) * _LN2), whole)


def exponent(x: Scalar) -> Scalar:
    """As `frexp` gives it."""
    tiny = abs(x) < _SMALLEST_NORMAL
    biased = tiny.choose(abs(x) * 2.0**54, abs(x)).reinterpreted() >> 52
    return ((abs(x) > 0) & (abs(x) < math.inf)).choose(biased - tiny.choose(1022 + 54, 1022), 0)


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """exp(x) is 1 plus the first, times 2 to the second. The third is that power, where it is a normal float."""
    shifted = _fma(x, 1 / _LN2, _WHOLE + 1023)
    twos = shifted - (_WHOLE + 1023)
    r = _fma(twos, -_LN2_REST, _fma(twos, -_LN2, x))
    return _fma(r * r, _polynomial(r, _EXP), r), twos, (shifted.reinterpreted() << 52).reinterpreted()


def _half_exp_if_large(x: Scalar, usual: Scalar) -> Scalar:
    excess, twos, _ = _exp_parts(x)
    return (x > _LARGEST_LOG).rarely((x > 711).choose(math.inf, _ldexp(excess + 1, twos - 1)), usual)


def _ldexp(x: Scalar, whole: Scalar) -> Scalar:
    """It takes two powers of 2 to reach the ends of the range."""
    half = (whole * 0.5).apply("rint")
    for each in (half, whole - half):
        x = x * ((each + (_WHOLE + 1023)).reinterpreted() << 52).reinterpreted()
    return x


def _centred_bits(x: Scalar) -> Scalar:
    """A positive float's bits, with the exponent that goes with a mantissa between sqrt(1/2) and sqrt(2)."""
    return x.reinterpreted() + (_ONE_BITS - _ROOT_HALF_BITS)


def _twos(bits: Scalar) -> Scalar:
    """The exponent as a float. AVX2 has no instruction to convert it."""
    return ((bits >> 52) | 0x4330000000000000).reinterpreted() - (2.0**52 + 1023)


def _log_of_parts(twos: Scalar, excess: Scalar) -> Scalar:
    """The logarithm of 2^twos (1 + excess)."""
    s = excess / (excess + 2)
    return _fma(twos, _LN2, _fma(s, _fma(s * s, _polynomial(s * s, _ATANH), -excess), excess))


def _with_special_logs(x: Scalar, usual: Scalar) -> Scalar:
    odd = ~((x >= _SMALLEST_NORMAL) & (x < 2.0**1022))
    special = (x < 0).choose(math.nan, x.equals(0).choose(-math.inf, x))
    return odd.rarely(special.unless(odd & (x > 0) & (x < math.inf)), usual)


def _log1p_of_fraction(x: Scalar) -> Scalar:
    """For x from 0 to 1."""
    upper = x > math.sqrt(2) - 1
    return _log_of_parts(upper.choose(1.0, 0.0), upper.choose(_fma(x, 0.5, -0.5), x))


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The even and the odd powers are summed apart, so that the processor can work on both at once."""
    square, sums = x * x, []
    for half in (coefficients[1::2], coefficients[::2]):
        total = x.graph.literal(half[-1])
        for coefficient in half[-2::-1]:
            total = _fma(total, square, coefficient)
        sums.append(total)
    return _fma(sums[0], x, sums[1])


def _fma(a: Scalar, b: Operand, c: Operand) -> Scalar:
    """`a * b + c`, rounded once."""
    return a.apply("fma", b, c, at_least=Type.FLOAT)
