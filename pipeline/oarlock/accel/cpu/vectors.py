"""The processor's vector registers as a type for kernels, and the innermost loop of a product.

A `Vector` holds `LANES` floats, and has +, - and * with another one or with a number. Places in
arrays are counted flat, and are not checked.
"""

import ctypes
import math
import operator
from itertools import chain
from typing import Any

import numba
import numpy
from llvmlite import ir
from numba.core import cgutils, codegen
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from oarlock.accel.shared.kernels import intrinsic


def _has_avx512() -> bool:
    given = getattr(numba.config, "CPU_FEATURES", None)
    return "+avx512f" in (codegen.get_host_cpu_features() if given is None else given)


HAS_AVX512 = _has_avx512()
LANES, ROWS = (16, 8) if HAS_AVX512 else (8, 4)
"""The floats in a vector, and how many rows of a product can each keep three in registers."""
PANEL = 3 * LANES
"""The number of a product's columns that are computed together."""
WIDTHS = 16
"""A width that is a multiple of this is whole vectors on every processor."""
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDEX = numba.int64
_Number = ir.IntType(32)


class _VectorType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


Vector = _VectorType()


def aligned(*shape: int) -> numpy.ndarray:
    """Return an empty array of floats that starts on a cache line, where vectors load fastest."""
    size = math.prod(shape)
    memory = numpy.empty(size + WIDTHS, "float32")
    first = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64 // 4
    return memory[first : first + size].reshape(shape)


def _address(context: Any, code: Any, kind: Any, array: Any, place: Any) -> Any:
    return code.gep(context.make_array(kind)(context, code, array).data, [place])


def _loaded(code: Any, address: Any) -> Any:
    return code.load(code.bitcast(address, _FLOATS.as_pointer()), align=4)


def _in_every_lane(code: Any, value: Any) -> Any:
    first = code.insert_element(_FLOATS(None), value, _Number(0))
    return code.shuffle_vector(first, first, ir.VectorType(_Number, LANES)(None))


def _define(operation: Any, instruction: str) -> None:
    def write(context: Any, code: Any, signature: Any, given: Any) -> Any:
        left, right = (
            value if kind == Vector else _in_every_lane(code, value)
            for kind, value in zip(signature.args, given, strict=True)
        )
        return getattr(code, instruction)(left, right, flags=["contract"])

    pairs = (Vector, Vector), (numba.float32, Vector)
    cases = [Vector(*pair) for pair in pairs]
    template = type("Arithmetic", (templates.ConcreteTemplate,), {"cases": cases})
    templates.infer_global(operation)(template)
    for pair in pairs:
        lower_builtin(operation, *pair)(write)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@intrinsic
def zeros(_: Any) -> Any:
    """Return a vector of zeros."""
    return Vector(), lambda *_: _FLOATS(None)


@intrinsic
def load(_: Any, array: Any, place: Any) -> Any:
    """Return the vector that starts at a place."""

    def write(context: Any, code: Any, _: Any, given: Any) -> Any:
        return _loaded(code, _address(context, code, array, *given))

    return Vector(array, _INDEX), write


@intrinsic
def load_apart(_: Any, array: Any, place: Any, stride: Any) -> Any:
    """Return a vector of the floats that lie `stride` apart, from a place on."""

    def write(context: Any, code: Any, _: Any, given: Any) -> Any:
        address, vector = _address(context, code, array, *given[:2]), _FLOATS(None)
        for lane in range(LANES):
            vector = code.insert_element(vector, code.load(address), _Number(lane))
            address = code.gep(address, [given[2]])
        return vector

    return Vector(array, _INDEX, _INDEX), write


@intrinsic
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    """Write a vector from a place on."""

    def write(context: Any, code: Any, _: Any, given: Any) -> None:
        address = _address(context, code, array, *given[:2])
        code.store(given[2], code.bitcast(address, _FLOATS.as_pointer()), align=4)

    return numba.void(array, _INDEX, Vector), write


@intrinsic
def store_best(_: Any, best: Any, which: Any, place: Any, one: Any, two: Any, three: Any) -> Any:
    """Write each lane's highest of three vectors to `best`, and its number to the bytes `which`.

    Of equals the first is taken, as in Thinc.
    """
    numbers = ir.VectorType(ir.IntType(8), LANES)

    def write(context: Any, code: Any, _: Any, given: Any) -> None:
        top, chosen = given[3], numbers(None)
        for number in (1, 2):
            is_higher = code.fcmp_ordered(">", given[3 + number], top)
            top = code.select(is_higher, given[3 + number], top)
            chosen = code.select(is_higher, numbers([number] * LANES), chosen)
        for kind, array, value in ((best, given[0], top), (which, given[1], chosen)):
            address = _address(context, code, kind, array, given[2])
            code.store(value, code.bitcast(address, value.type.as_pointer()), align=1)

    return numba.void(best, which, _INDEX, Vector, Vector, Vector), write


@intrinsic
def higher(_: Any, one: Any, other: Any) -> Any:
    """Return the higher of two vectors in each lane."""

    def write(context: Any, code: Any, _: Any, given: Any) -> Any:
        return code.select(code.fcmp_ordered(">", given[1], given[0]), given[1], given[0])

    return Vector(Vector, Vector), write


@intrinsic
def power_of_two(_: Any, exponents: Any) -> Any:
    """Return 2 to the power of each lane, which must not be positive. Below -100 it is as for that.

    The nearest whole number goes into the result's exponent, and the rest through Taylor's series.
    """
    numbers = ir.VectorType(_Number, LANES)

    def write(context: Any, code: Any, _: Any, given: Any) -> Any:
        least, half = _FLOATS([-100.0] * LANES), _FLOATS([0.5] * LANES)
        exponent = code.select(code.fcmp_ordered(">", given[0], least), given[0], least)
        whole = code.fptosi(code.fsub(exponent, half), numbers)
        rest, power = code.fsub(exponent, code.sitofp(whole, _FLOATS)), _FLOATS(None)
        for degree in range(6, -1, -1):
            factor = _FLOATS([math.log(2) ** degree / math.factorial(degree)] * LANES)
            power = code.fmul(power, rest, flags=["contract"])
            power = code.fadd(power, factor, flags=["contract"])
        bits = code.add(code.bitcast(power, numbers), code.shl(whole, numbers([23] * LANES)))
        return code.bitcast(bits, _FLOATS)

    return Vector(Vector), write


def _multiplying(vectors: int) -> Any:
    """Return the function `multiply` for the first so many vectors of a panel's columns."""

    def write(context: Any, code: Any, signature: Any, given: Any) -> None:
        target, left, right = (
            _address(context, code, signature.args[at], *given[at : at + 2]) for at in (0, 2, 6)
        )
        (row_step, step), depth, lefts = given[4:6], given[8], [left]
        while len(lefts) < ROWS:
            lefts.append(code.gep(lefts[-1], [row_step]))
        held = [[cgutils.alloca_once(code, _FLOATS) for _ in range(vectors)] for _ in lefts]
        for total in chain(*held):
            code.store(_FLOATS(None), total)
        with cgutils.for_range(code, depth) as loop:
            place = code.mul(loop.index, step)
            line = code.gep(right, [code.mul(loop.index, loop.index.type(PANEL))])
            parts = [_loaded(code, code.gep(line, [_Number(n * LANES)])) for n in range(vectors)]
            for left, totals in zip(lefts, held, strict=True):
                factor = _in_every_lane(code, code.load(code.gep(left, [place])))
                for part, total in zip(parts, totals, strict=True):
                    term = code.fmul(part, factor, flags=["contract"])
                    code.store(code.fadd(code.load(total), term, flags=["contract"]), total)
        for row, totals in enumerate(held):
            for number, total in enumerate(totals):
                address = code.gep(target, [_Number(row * PANEL + number * LANES)])
                code.store(code.load(total), code.bitcast(address, _FLOATS.as_pointer()), align=4)

    @intrinsic
    def multiply(
        _: Any,
        sums: Any,
        at: Any,
        rows: Any,
        first: Any,
        row_step: Any,
        step: Any,
        panel: Any,
        start: Any,
        depth: Any,
    ) -> Any:
        """Write the product of `ROWS` rows and `PANEL` columns to `sums`, from the place `at` on.

        The rows begin `row_step` apart from `first` on, and each has `depth` floats that lie `step`
        apart. The columns are `depth` rows of `panel`, from `start`. Each sum is taken in order, so
        it does not depend on the other rows.
        """
        return numba.void(sums, _INDEX, rows, *[_INDEX] * 3, panel, _INDEX, _INDEX), write

    return multiply


multiply_a_third, multiply_two_thirds, multiply = map(_multiplying, (1, 2, 3))
