"""Products of weight bytes and signed activation bytes, in each CPU's instructions. All give equal sums.

Weights are stored unsigned, as x86 needs them, with `Scheme.zero` added. Each group of activations carries the
correction for that, from which its sums start.
"""

from collections.abc import Callable

from inference.llm.kernels.formats import Scheme
from inference.llm.kernels.language import F32, I8, I16, I32, Value, as_value, call, pin_to_register, select, vector
from inference.llm.kernels.targets import compiling_for


class Dots:
    """For any CPU. Works on one register, with four bytes for each of `lanes` channels."""

    lanes, rows = 8, 4  # The sums of so many rows stay in registers.
    widens = False  # the instruction adds into 32 bits by itself

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.narrow = scheme.narrow and not self.widens  # sums are kept in two 16-bit lanes for each channel
        self.bytes, self.shorts, self.words = (vector(t, self.lanes * 32 // t.width) for t in (I8, I16, I32))

    def decode_weights(self, codes: Value) -> Value:
        levels = [level + self.scheme.zero for level in self.scheme.levels]
        return self._lookup_levels(levels, codes) if levels else codes

    def start(self, correction: Value) -> Value:
        sums = as_value(correction, self.words)
        return sums.cast_bits(self.shorts) if self.narrow else sums

    def add(self, sums: Value, weights: Value, four_inputs: Value) -> Value:
        return self._add(sums, weights, as_value(four_inputs, self.words).cast_bits(self.bytes))

    def make_scaler(self, scales: Value) -> Callable[[Value], Value]:
        """From finished sums to floats, times one signed byte for each channel."""
        if not self.narrow:
            factors = scales.convert("sitofp", F32)
            return lambda sums: sums.convert("sitofp", F32) * factors
        twice = scales.shuffle(lane // 2 for lane in range(2 * self.lanes)).convert("sext", I16)
        return lambda sums: self._multiply_shorts(sums, twice).convert("sitofp", F32)

    def _add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        pairs = self._multiply_bytes(weights, inputs)
        return sums + (pairs if self.narrow else self._multiply_shorts(pairs, as_value(1, self.shorts)))

    def _lookup_levels(self, table: list[int], codes: Value) -> Value:
        options = [as_value(entry, self.bytes) for entry in table]
        for bit in range(4):
            odd = (codes & (1 << bit)) > 0
            options = [select(odd, high, low) for low, high in zip(options[::2], options[1::2], strict=True)]
        return options[0]

    def _multiply_bytes(self, weights: Value, inputs: Value) -> Value:
        weights, inputs = weights.cast_bits(self.shorts), inputs.cast_bits(self.shorts)
        return (weights & 255) * (inputs << 8).shift_signed(8) + (weights >> 8) * inputs.shift_signed(8)

    def _multiply_shorts(self, first: Value, second: Value) -> Value:
        first, second = first.cast_bits(self.words), second.cast_bits(self.words)
        low = (first << 16).shift_signed(16) * (second << 16).shift_signed(16)
        return low + first.shift_signed(16) * second.shift_signed(16)


class _Avx2(Dots):
    def add(self, sums: Value, weights: Value, four_inputs: Value) -> Value:
        # Left alone, LLVM regroups integer additions until the sums no longer fit in registers.
        return pin_to_register(super().add(sums, weights, four_inputs))

    def _lookup_levels(self, table: list[int], codes: Value) -> Value:
        name = "llvm.x86.avx512.pshuf.b.512" if self.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        return call(name, self.bytes, as_value(table * (self.lanes // 4), self.bytes), codes)

    def _multiply_bytes(self, weights: Value, inputs: Value) -> Value:
        return call("llvm.x86.avx2.pmadd.ub.sw", self.shorts, weights, inputs)

    def _multiply_shorts(self, first: Value, second: Value) -> Value:
        return call("llvm.x86.avx2.pmadd.wd", self.words, first, second)


class _Avx512(_Avx2):
    lanes, rows = 16, 8

    def _multiply_bytes(self, weights: Value, inputs: Value) -> Value:
        return call("llvm.x86.avx512.pmaddubs.w.512", self.shorts, weights, inputs)

    def _multiply_shorts(self, first: Value, second: Value) -> Value:
        return call("llvm.x86.avx512.pmaddw.d.512", self.words, first, second)


class _AvxVnni(_Avx2):
    widens = True

    def _add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(f"llvm.x86.avx512.vpdpbusd.{self.lanes * 32}", self.words, sums, weights, inputs)


class _Avx512Vnni(_AvxVnni):
    lanes, rows = 16, 8


class _Sdot(Dots):
    """ARM multiplies signed bytes. Weights that reach past 127 are made signed, and then need no correction."""

    lanes, rows, widens = 4, 3, True

    def decode_weights(self, codes: Value) -> Value:
        weights = super().decode_weights(codes)
        return weights ^ 128 if self.scheme.zero == 128 else weights

    def start(self, correction: Value) -> Value:
        return as_value(0, self.words) if self.scheme.zero == 128 else super().start(correction)

    def _add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, sums, weights, inputs)

    def _lookup_levels(self, table: list[int], codes: Value) -> Value:
        return call("llvm.aarch64.neon.tbl1.v16i8", self.bytes, as_value(table, self.bytes), codes)


def create_dots(scheme: Scheme) -> Dots:
    kinds: dict[str, type[Dots]] = {"avx512vnni": _Avx512Vnni, "avxvnni": _AvxVnni, "avx512bw": _Avx512, "avx2": _Avx2}
    kinds |= {"dotprod": _Sdot, "portable": Dots}
    return kinds[compiling_for.get().instructions](scheme)
