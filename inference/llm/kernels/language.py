"""Numbers, vectors, memory and loops as Python objects whose use writes LLVM IR.

A kernel runs once, at compile time: Python's own `for` and `if` unroll and specialize, while `loop` and `emit_if`
remain.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, ADDRESS, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
LANES = 16  # LLVM splits such a vector over as many registers as the CPU needs.
builder: ContextVar[Any] = ContextVar("builder")


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _make_operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        emit = getattr(builder.get(), on_floats if self.element == F32 else on_integers)
        return Value(emit(self.ref, as_value(other, self.type).ref))

    return apply


def _make_comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        emit = builder.get().fcmp_ordered if self.element == F32 else builder.get().icmp_signed
        return Value(emit(symbol, self.ref, as_value(other, self.type).ref))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. The right side of an operator is widened to the left's type. Integers are not negative
    where they are divided, and `>>` fills with zeros."""

    ref: Any

    __add__, __sub__, __mul__ = (
        _make_operator("add", "fadd"),
        _make_operator("sub", "fsub"),
        _make_operator("mul", "fmul"),
    )
    __truediv__, __floordiv__, __mod__ = _make_operator("", "fdiv"), _make_operator("udiv"), _make_operator("urem")
    __or__, __xor__ = _make_operator("or_"), _make_operator("xor")
    __and__, __lshift__, __rshift__ = _make_operator("and_"), _make_operator("shl"), _make_operator("lshr")
    __lt__, __gt__, __ge__, equals = (
        _make_comparison("<"),
        _make_comparison(">"),
        _make_comparison(">="),
        _make_comparison("=="),
    )
    shift_signed = _make_operator("ashr")

    @property
    def type(self) -> Any:
        return self.ref.type

    @property
    def element(self) -> Any:
        return getattr(self.type, "element", self.type)

    def __getitem__(self, lane: int) -> "Value":
        return Value(builder.get().extract_element(self.ref, I32(lane)))

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """A vector of these lanes; those of `other` are numbered after its own."""
        order = list(lanes)
        return Value(builder.get().shuffle_vector(self.ref, (other or self).ref, vector(I32, len(order))(order)))

    def cast_bits(self, type_: Any) -> "Value":
        return Value(builder.get().bitcast(self.ref, type_))

    def convert(self, how: str, element: Any) -> "Value":
        """`how` is LLVM's name: sext, zext, trunc, sitofp, fpext or fptrunc."""
        target_type = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(getattr(builder.get(), how)(self.ref, target_type))


def as_value(value: Any, type_: Any = I64) -> Value:
    """A Python number or list as a constant, or a number in every lane of a vector."""
    if isinstance(value, list):
        return Value(type_(value))
    if not isinstance(value, Value):
        return Value(type_([value] * type_.count if isinstance(type_, ir.VectorType) else value))
    if value.type == type_ or not isinstance(type_, ir.VectorType):
        return value
    return Value(builder.get().insert_element(type_(ir.Undefined), value.ref, I32(0))).shuffle([0] * type_.count)


@dataclass(frozen=True, eq=False)
class Pointer:
    ref: Any
    element: Any

    @classmethod
    def from_address(cls, address: Value, element: Any) -> "Pointer":
        return cls(builder.get().inttoptr(address.ref, ADDRESS), element)

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(builder.get().gep(self.ref, [as_value(offset).ref], source_etype=self.element), self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(builder.get().load((self + offset).ref, typ=self.element, align=1))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        builder.get().store(value.ref, (self + offset).ref, align=1)

    def load(self, offset: Value | int = 0, lanes: int = LANES) -> Value:
        return Value(builder.get().load((self + offset).ref, typ=vector(self.element, lanes), align=1))

    def to(self, element: Any) -> "Pointer":
        return Pointer(self.ref, element)

    def prefetch(self) -> None:
        call("llvm.prefetch.p0", VOID, Value(self.ref), as_value(0, I32), as_value(3, I32), as_value(1, I32))


@dataclass(frozen=True, eq=False)
class Grid:
    """A two-dimensional array whose rows need not be adjacent, such as some columns of a wider one."""

    start: Pointer
    stride: Value

    def __getitem__(self, row: Value | int) -> Pointer:
        return self.start + self.stride * row


# What a kernel's parameters can be, besides an integer `Value`: the type in the kernel, and numpy's name for it.
Real = Annotated[Value, F32, "float32"]
Bytes = Annotated[Pointer, I8, "uint8"]
Floats = Annotated[Pointer, F32, "float32"]
Integers = Annotated[Pointer, I64, "int64"]
ByteRows = Annotated[Grid, I8, "uint8"]
FloatRows = Annotated[Grid, F32, "float32"]


def concatenate(vectors: list[Value]) -> Value:
    """Concatenate `vectors`, which have equal lengths and whose count is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.shuffle(range(2 * first.type.count), second) for first, second in pairs]
    return vectors[0]


def allocate_local(element: Any, count: int = 1) -> Pointer:
    """Allocate `count` elements on the stack. LLVM keeps an allocation that is only accessed in full in a register."""
    with builder.get().goto_entry_block():
        storage = builder.get().alloca(ir.ArrayType(element, count))
    storage.type, storage.align = ADDRESS, 64
    return Pointer(storage, element)


class Variable:
    def __init__(self, value: Any, type_: Any = None) -> None:
        self._storage = allocate_local(type_ or value.type)
        self.value = as_value(value, self._storage.element)

    @property
    def value(self) -> Value:
        return self._storage[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._storage[0] = value


@contextmanager
def emit_while(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder.get()
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().ref, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


@contextmanager
def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    index = Variable(start, I64)
    with emit_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def emit_if(condition: Value) -> Any:
    return builder.get().if_then(condition.ref)


def emit_if_else(condition: Value) -> Any:
    """`with either(condition) as (then, otherwise):`, and inside it `with then:` and `with otherwise:`."""
    return builder.get().if_else(condition.ref)


def call(name: str, result: Any, *arguments: Value, flags: tuple[str, ...] = ()) -> Value:
    module = builder.get().module
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [a.type for a in arguments]), name
    )
    return Value(builder.get().call(function, [argument.ref for argument in arguments], fastmath=flags))


def pin_to_register(value: Value) -> Value:
    """An empty x86 instruction that takes the value, which is thus computed here and as written."""
    return Value(builder.get().asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value.ref], True))


def _call_float_intrinsic(name: str, result: Any, *arguments: Value, flags: tuple[str, ...] = ()) -> Value:
    lanes = getattr(arguments[-1].type, "count", 0)
    return call(f"llvm.{name}.{f'v{lanes}' if lanes else ''}f32", result, *arguments, flags=flags)


def select(condition: Value, chosen: Value, otherwise: Any) -> Value:
    return Value(builder.get().select(condition.ref, chosen.ref, as_value(otherwise, chosen.type).ref))


def maximum(first: Value, second: Any) -> Value:
    return select(first > second, first, second)


def minimum(first: Value, second: Any) -> Value:
    return select(first < second, first, second)


def clamp(value: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(value, low), high)


def fma(first: Value, second: Any, addend: Any) -> Value:
    return _call_float_intrinsic(
        "fmuladd", first.type, first, as_value(second, first.type), as_value(addend, first.type)
    )


def sqrt(value: Value) -> Value:
    return _call_float_intrinsic("sqrt", value.type, value)


def absolute(value: Value) -> Value:
    return _call_float_intrinsic("fabs", value.type, value)


def reduce_sum(value: Value) -> Value:
    return _call_float_intrinsic("vector.reduce.fadd", F32, as_value(-0.0, F32), value, flags=("reassoc",))


def reduce_max(value: Value) -> Value:
    return _call_float_intrinsic("vector.reduce.fmax", F32, value, flags=("nnan",))


ROUNDER = 1.5 * 2**23  # After this is added to a float, its low bits hold the nearest integer.


def round_to_nearest(value: Value) -> Value:
    return value + ROUNDER - ROUNDER


def exp(value: Value) -> Value:
    """2^n e^r with a small r, to float32's precision, for arguments between -80 and 80; others are clamped."""
    if not isinstance(value.type, ir.VectorType):
        return exp(as_value(value, vector(F32, 4)))[0]
    value = clamp(value, -80.0, 80.0)
    rounded = fma(value, 1.4426950408889634, ROUNDER)
    exponent = rounded - ROUNDER
    remainder = fma(exponent, 2.12194440e-4, fma(exponent, -0.693359375, value))  # ln 2, in two parts
    series = as_value(1 / 720, value.type)
    for coefficient in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = fma(series, remainder, coefficient)
    integers = vector(I32, value.type.count)
    return (series.cast_bits(integers) + (rounded.cast_bits(integers) << 23)).cast_bits(value.type)


def reciprocal(value: Value) -> Value:
    return as_value(1.0, value.type) / value


def sigmoid(value: Value) -> Value:
    return reciprocal(exp(value * -1.0) + 1.0)


def silu(value: Value) -> Value:
    return value / (exp(value * -1.0) + 1.0)


def softplus(value: Value) -> Value:
    """max(x, 0) + ln(1 + e) with e = exp(-|x|), and ln(1 + e) = 2 artanh(z) with z = e / (2 + e), at most 1/3."""
    small = exp(absolute(value) * -1.0)
    ratio = small / (small + 2.0)
    series = as_value(0.0, value.type)
    for power in range(15, 0, -2):
        series = fma(series, ratio * ratio, 2 / power)
    return fma(series, ratio, maximum(value, 0.0))
