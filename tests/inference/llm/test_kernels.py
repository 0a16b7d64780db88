import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.errors import Refused
from inference.llm.kernels.formats import BFLOAT16, FLOAT32, INT4, INT8, MXFP4, NF4
from inference.llm.kernels.layers import apply
from inference.llm.kernels.program import Program, Stage, StepCount
from inference.llm.kernels.rows import rms_norm
from inference.llm.kernels.targets import list_runnable_targets
from tests.inference.llm.helpers import pack

RUNNABLE = list(list_runnable_targets().values())
named = {"ids": lambda scheme: scheme.name}


def unpack_matrix(matrix):
    return matrix.dequantize_rows(np.arange(matrix.height))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("scheme", "error"), [(INT8, 0.007), (INT4, 0.083), (NF4, 0.094), (FLOAT32, 0)])
def test_packing_loses_no_more_than_its_bits_must(scheme, error):
    weight = torch.randn(50, 200, generator=torch.manual_seed(0))
    assert compute_relative_error(unpack_matrix(pack(weight, scheme))[:50], weight.numpy()) <= error


def test_nf4_is_the_nf4_that_qlora_trains_on():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(32, 256, generator=torch.manual_seed(0))
    expected = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")).numpy()
    assert np.median(np.abs(unpack_matrix(pack(weight, NF4)) - expected)) < 0.01


def test_weights_that_are_not_numbers_are_refused():
    with pytest.raises(Refused, match="damaged"):
        pack(torch.full((16, 32), torch.nan), INT8)


@pytest.mark.parametrize("scheme", [INT8, INT4, NF4, MXFP4, FLOAT32, BFLOAT16], **named)
@settings(max_examples=25)
@given(st.integers(1, 19), st.integers(1, 40), st.integers(1, 100), st.integers(0, 99))
def test_a_product_is_right_and_the_same_on_every_cpu_and_in_every_batch(scheme, rows, height, width, seed):
    torch.manual_seed(seed)
    weight, bias, inputs = torch.randn(height, width), torch.randn(height), torch.randn(rows, width).numpy()
    matrix = pack(weight, scheme)
    matrix.bias[:height] = bias
    best, *others = (apply(matrix, inputs, target) for target in RUNNABLE)
    tolerance = (0.05 if scheme.quantized else 1e-5) * width**0.5
    np.testing.assert_allclose(best, inputs @ unpack_matrix(matrix).T + matrix.bias, atol=tolerance)
    for other in others:
        np.testing.assert_allclose(other, best, atol=1e-4)
    assert np.array_equal(apply(matrix, inputs[-1:], RUNNABLE[0]), best[-1:])


@pytest.mark.parametrize("scheme", [INT8, INT4, NF4, MXFP4], **named)
def test_sums_do_not_overflow_when_activations_line_up_with_weights(scheme):
    torch.manual_seed(0)
    spikes = torch.arange(32)[None] < torch.arange(1, 33)[:, None]
    weight = torch.cat(
        [spikes * 1.0, spikes * -1.0, torch.randn(64, 32).sign(), torch.randn(64, 32), torch.zeros(1, 32)]
    )
    matrix = pack(weight, scheme)
    for target in RUNNABLE:
        actual = apply(matrix, weight.numpy(), target)
        np.testing.assert_allclose(actual, weight.numpy() @ unpack_matrix(matrix).T, atol=0.6)


def test_threads_share_the_work_and_change_nothing(monkeypatch):
    matrix, inputs = pack(torch.randn(1024, 512), INT8), torch.randn(9, 512).numpy()
    results = []
    for threads in [1] + [5] * 30:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(apply(matrix, inputs, RUNNABLE[0]))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arguments: arguments.pop(), "takes 6 arguments, not 5"),
        (lambda arguments: arguments.__setitem__(1, np.ones(32)), "weight must be an array of float32"),
        (lambda arguments: arguments.__setitem__(1, np.ones(16, np.float32)), "hold 32 elements"),
        (lambda arguments: arguments.__setitem__(0, arguments[0][:3]), "source must have 4 contiguous rows"),
        (lambda arguments: arguments.__setitem__(0, np.ones((32, 32), np.float32).T), "contiguous rows"),
        (lambda arguments: arguments.__setitem__(5, 32.0), "width must be an integer"),
    ],
)
def test_arguments_are_checked_when_a_program_is_built(change, message):
    rows = np.ones((4, 32), np.float32)
    arguments = [rows, rows[0], 1e-6, rows.copy(), np.zeros((4, 40), np.uint8), 32]
    Program([Stage(rms_norm(*arguments, scheme=INT8), StepCount(4))], RUNNABLE[0])
    change(arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        Program([Stage(rms_norm(*arguments, scheme=INT8), StepCount(4))], RUNNABLE[0])
