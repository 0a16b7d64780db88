"""How weights and activations are laid out for the kernels.

Weights come in panels of 16 output channels. Quantized ones are cut along the input into groups of 32, each with a
one-byte scale that is itself a multiple of one float for the channel. Activations get a float scale for each group of
32, since one large activation would ruin a scale shared more widely.
"""

from dataclasses import dataclass

PANEL, GROUP = 16, 32
STEPS = GROUP // 4  # One instruction multiplies four inputs of each channel.
PACKED_GROUP = GROUP + 8  # bytes of quantized activations: the codes, their scale, and the correction for `zero`

# AVX2 multiplies bytes in pairs into 16 bits, and widening each result would halve its speed. So inputs 0, 1, 4, 5...
# of a group are summed in one 16-bit lane, and 2, 3, 6, 7... in another. By Cauchy-Schwarz a lane cannot overflow while
# the product of its two lengths is below 2^15, and rounding adds at most 2 to each: 202 x 162 = 32,724.
WEIGHT_LENGTH, ACTIVATION_LENGTH = 200, 160

# The quantiles of the normal distribution that NF4 stands for (Dettmers et al. 2023, QLoRA), times 127.
NF4_LEVELS = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
# The values of the 4-bit floats in MXFP4, times 2.
FP4_LEVELS = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    zero: int = 0  # the unsigned byte that stands for a weight of 0; floats have none
    narrow: bool = False  # a group's sums fit in 16-bit lanes
    levels: tuple[int, ...] = ()  # what each code stands for, where they are not evenly spaced

    @property
    def quantized(self) -> bool:
        return self.zero > 0

    @property
    def group_bytes(self) -> int:
        """Of one panel."""
        return PANEL * GROUP * self.bits // 8

    def count_input_bytes(self, width: int) -> int:
        """Of one row of the activations that such weights multiply."""
        return width // GROUP * PACKED_GROUP if self.quantized else width * 4


INT8, INT4 = Scheme("int8", 8, 128, True), Scheme("int4", 4, 8, True)
NF4, MXFP4 = Scheme("nf4", 4, 128, False, NF4_LEVELS), Scheme("mxfp4", 4, 12, True, FP4_LEVELS)
FLOAT32, BFLOAT16 = Scheme("float32", 32), Scheme("bfloat16", 16)  # Both are multiplied in float32.
SCHEMES = {scheme.name: scheme for scheme in (INT8, INT4, NF4, FLOAT32)}
