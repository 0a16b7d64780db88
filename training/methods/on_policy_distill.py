"""On-policy distillation (Agarwal et al., 2024): a teacher corrects each token of the student's own rollouts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from inference.llm.chat_format import TemplateOptions
from inference.messages import append_system_text
from training.data.packing import Example, Pack, TokenSequence
from training.methods import losses
from training.methods.language import Distill
from training.methods.on_policy import OnPolicyMethod

TARGET_TOKENS = 32  # kept of each target distribution; all other tokens count as one


class TokenTargetMethod(OnPolicyMethod):
    """Minimizes KL(student || target) at each token of the rollouts. A subclass supplies the target's logits."""

    def iter_target_logits(self, examples: list[Example], pack: Pack) -> Iterator[Tensor]:
        """Yield the target's logits for each sequence of `pack`: (labels, vocabulary)."""
        raise NotImplementedError

    def attach_targets(self, examples: list[Example]) -> None:
        """Store each sequence's likeliest target tokens and their log-probabilities in `extra["targets"]`."""

        def attach(group: list[Example], pack: Pack) -> None:
            distributions = (logits.log_softmax(-1) for logits in self.iter_target_logits(group, pack))
            targets = (rows.topk(min(TARGET_TOKENS, rows.shape[1])) for rows in distributions)
            for example in group:
                example.extra["targets"] = [next(targets) for _ in example.sequences]

        self.batcher.map_micro_batches(examples, attach)

    def compute_divergence(self, examples: list[Example], pack: Pack) -> tuple[Tensor, Tensor]:
        """Return the KL divergence from the target and the label's log-probability, at each label of `pack`."""
        targets = [target for example in examples for target in example.extra["targets"]]
        target_ids = torch.cat([target.indices for target in targets])
        target_logprobs = torch.cat([target.values for target in targets])
        logprobs = self.student.compute_logprobs(pack, labels=torch.cat([target_ids, pack.labels[:, None]], 1))
        return losses.compute_top_k_reverse_kl(logprobs[:, :-1], target_logprobs), logprobs[:, -1]


class OnPolicyDistill(TokenTargetMethod, Distill):
    """The teacher also sees its own system prompt, such as a rubric's rules, and the student does not."""

    units = {"loss": "tokens", "length": "answers"}

    @torch.no_grad()
    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        rollouts = [group.to_example() for group in self.sample_groups(examples, step)]
        self.attach_targets(rollouts)
        return rollouts

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        divergence, _ = self.compute_divergence(examples, pack)
        return {
            "loss": pack.sum_per_example(pack.sum_per_sequence(divergence)),
            "length": pack.sum_per_example(divergence.new_tensor(pack.lengths)),
        }

    def iter_target_logits(self, examples: list[Example], pack: Pack) -> Iterator[Tensor]:
        teacher_pack = Pack([self._add_instructions(example) for example in examples], pack.device)
        states = self.teacher.compute_hidden_states(teacher_pack)[teacher_pack.to_tensor(teacher_pack.rows)]
        for sequence_states in states.split(teacher_pack.lengths):
            yield self.teacher.compute_logits(sequence_states)[:, : self.width]

    def _add_instructions(self, example: Example) -> Example:
        """Return the example's rollouts after the prompt that the teacher sees."""
        record = example.extra["record"]
        assert self.task.guide is not None
        context = append_system_text(record.context, self.task.guide.system_prompt)
        prompt = self.student.chat.encode_prompt(context, options=TemplateOptions(record.tools))
        answers = [sequence.labels.tolist() for sequence in example.sequences]
        return Example([TokenSequence.from_prompt_and_answer(prompt, answer) for answer in answers])
