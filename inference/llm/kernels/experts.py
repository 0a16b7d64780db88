"""Mixtures of experts: choosing each token's experts, sorting the (token, expert) pairs by expert, and summing."""

from typing import Any

from inference.llm.kernels.compiler import kernel
from inference.llm.kernels.language import (
    F32,
    I64,
    LANES,
    FloatRows,
    Floats,
    Integers,
    Value,
    Variable,
    as_value,
    emit_if,
    exp,
    fma,
    loop,
    maximum,
    select,
    vector,
)
from inference.llm.kernels.matmul import RUN_WORDS

_SELECTED_SCORE = -1e30


def _get_route_sizes(a: Any) -> dict[str, Any]:
    pairs = a.rows * a.active
    return {"logits": (a.rows, a.experts), "expert_scales": a.experts, "choices": pairs, "weights": pairs}


@kernel(_get_route_sizes)
def route(
    row: Value,
    logits: FloatRows,
    expert_scales: Floats,
    experts: Value,
    active: Value,
    renormalize: Value,
    choices: Integers,
    weights: Floats,
) -> None:
    """The experts with the largest logits, weighted by the softmax over all experts or, renormalized, over those."""
    scores, highest = logits[row], Variable(_SELECTED_SCORE, F32)
    with loop(0, experts) as expert:
        highest.value = maximum(highest.value, scores[expert])
    mass = Variable(0.0, F32)
    with emit_if(renormalize.equals(0)), loop(0, experts) as expert:
        mass.value += exp(scores[expert] - highest.value)
    with loop(row * active, (row + 1) * active) as pair:
        best, best_score = Variable(0, I64), Variable(_SELECTED_SCORE, F32)
        with loop(0, experts) as expert:
            best.value = select(scores[expert] > best_score.value, expert, best.value)
            best_score.value = maximum(scores[expert], best_score.value)
        choices[pair], weights[pair] = best.value, exp(best_score.value - highest.value)
        scores[best.value] = as_value(_SELECTED_SCORE, F32)
        mass.value += select(renormalize > 0, weights[pair], 0.0)
    with loop(row * active, (row + 1) * active) as pair:
        weights[pair] = weights[pair] / mass.value * expert_scales[choices[pair]]


def _get_sort_sizes(a: Any) -> dict[str, Any]:
    pairs = dict.fromkeys(("choices", "pair_rows", "tokens", "row_experts"), max(len(a.choices), len(a.tokens)))
    return pairs | {"pair_count": 1, "cursors": a.experts, "runs": a.experts * RUN_WORDS, "run_count": 1}


@kernel(_get_sort_sizes)
def sort_by_expert(
    _: Value,
    choices: Integers,
    pair_count: Integers,
    experts: Value,
    active: Value,
    cursors: Integers,
    pair_rows: Integers,
    tokens: Integers,
    row_experts: Integers,
    runs: Integers,
    run_count: Integers,
) -> None:
    """A counting sort. Each pair gets a row, `pair_rows[pair]`, and each expert that has any a run of rows."""
    with loop(0, experts) as expert:
        cursors[expert] = as_value(0)
    with loop(0, pair_count[0]) as pair:
        cursors[choices[pair]] += 1
    first, run_index = Variable(0, I64), Variable(0, I64)
    with loop(0, experts) as expert:
        count, cursors[expert] = cursors[expert], first.value
        with emit_if(count > 0):
            run = runs + run_index.value * RUN_WORDS
            run[0], run[1], run[2] = expert, first.value, count
            first.value, run_index.value = first.value + count, run_index.value + 1
    run_count[0] = run_index.value
    with loop(0, pair_count[0]) as pair:
        row = pair_rows[pair] = cursors[choices[pair]]
        tokens[row], row_experts[row], cursors[choices[pair]] = pair // active, choices[pair], row + 1


def _get_mix_sizes(a: Any) -> dict[str, Any]:
    pairs = a.rows * a.active
    return {"results": (pairs, a.width), "pair_rows": pairs, "weights": pairs, "target": (a.rows, a.width)}


@kernel(_get_mix_sizes)
def mix(
    row: Value,
    results: FloatRows,
    pair_rows: Integers,
    weights: Floats,
    active: Value,
    target: FloatRows,
    accumulate: Value,
    width: Value,
) -> None:
    with loop(0, width, LANES) as column:
        value = Variable(select(accumulate > 0, target[row].load(column), 0.0), vector(F32))
        with loop(row * active, (row + 1) * active) as pair:
            value.value = fma(results[pair_rows[pair]].load(column), weights[pair], value.value)
        target[row][column] = value.value
