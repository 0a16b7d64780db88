"""Whether two final answers are equivalent. math-verify's parser uses `eval`, so it runs only in the sandbox."""

import re
from collections.abc import Sequence

from evaluation import sandbox
from evaluation.scoring.text import extract_last_boxed

_PACKAGES = ("math-verify", "latex2sympy2_extended", "antlr4-python3-runtime", "sympy", "mpmath")
SECONDS_PER_ANSWER = 10  # of processor time
_SECONDS_TO_START = 20


def require_sandbox() -> None:
    sandbox.verify("check_maths", (SECONDS_PER_ANSWER, [(r"$\frac{1}{2}$", "$0.5$")]), True, _PACKAGES)


def check_equivalence(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """For each (gold answer in LaTeX, the model's whole solution), whether the solution ends on that answer."""
    cases = [(rf"$\boxed{{{gold}}}$", _extract_final_expression(solution)) for gold, solution in pairs]
    verdicts: list[bool] = []
    while remaining := cases[len(verdicts) :]:
        seconds = _SECONDS_TO_START + SECONDS_PER_ANSWER * len(remaining)
        replies = sandbox.run("check_maths", (SECONDS_PER_ANSWER, remaining), seconds=seconds, packages=_PACKAGES)
        # An answer that ended the process is wrong, and a new process takes those after it.
        verdicts += [reply is True for reply in [*replies, False]][: len(remaining)]
    return verdicts


def _extract_final_expression(solution: str) -> str:
    answer = extract_last_boxed(solution)
    if answer is None and not re.search(r"(?<!\\)\$|\\[(\[]|\n|(?<![\\{A-Za-z])[A-Za-z]{2,} ", solution.strip()):
        answer = solution.strip().removesuffix(".")  # a bare expression, with no prose or delimiter around it
    return solution if answer is None else rf"$\boxed{{{answer}}}$"
