"""SFT on demonstrations, which also trains the decisions of conditional rules."""

from torch import Tensor

from training.data.packing import Example, Pack
from training.improve.decisions import DECISION_WEIGHT, compute_decision_losses, draw_decision_examples
from training.methods.sft import Sft


class WarmStart(Sft):
    units = {"nll": "tokens", "decision_loss": "records"}
    objective = {"nll": 1.0, "decision_loss": DECISION_WEIGHT}

    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        return examples if step is None else examples + draw_decision_examples(self, step)

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logprobs = pack.sum_per_sequence(self.student.compute_logprobs(pack))
        is_demonstration = logprobs.new_tensor(["is_required" not in example.extra for example in examples])
        return {
            "nll": -pack.sum_per_example(logprobs) * is_demonstration,
            "decision_loss": compute_decision_losses(examples, logprobs),
        }
