"""The hyperparameters of Improve's recipe. `benchmarks.rules` and `benchmarks.learning` can override each one."""

from dataclasses import dataclass, replace

from training.config.settings import Settings

WARM_START_CLASS = "training.improve.warm_start.WarmStart"


@dataclass(frozen=True)
class ImproveConfig:
    # Demonstrations, and the supervised warm start on them
    demonstration_count: int = 200
    max_prompts: int = 500  # that demonstrations and rollouts draw from
    max_judged_prompts: int = 300  # the same, where a judge reads each one
    min_condition_certainty: float = 0.65  # of the judge, below which a prompt is not trained on
    min_prompts: int = 100  # With fewer, the teacher generates more.
    edit_replies: bool = True  # Whether a reply that breaks a rule is repaired by adding and removing sentences.
    tailor_sentences: bool = True  # Whether a rule without a condition or a phrase gets a new sentence for each prompt.
    off_topic_cost: float = 0.25  # in the reward. If it is not 0, an off-topic draft also gets a second attempt.
    leading_sentences: int = 3  # for each conditional rule. A reply to which it applies opens with one of them.
    train_decisions: bool = True  # Whether each step has the loss of `training.improve.decisions`.
    warm_start_epochs: float = 3
    warm_start_rate_factor: float = 1.0  # of the job's learning rate
    warm_start_batch_size: int = 4

    # On-policy rounds against rules. Without rules, the method's description has these.
    rule_rounds: int = 4
    judged_rule_rounds: int = 3  # where a judge reads every rollout
    rule_rate_factor: float = 0.3
    rule_batch_size: int = 8
    rule_samples: int = 2

    # Rollouts
    temperature: float = 0.8
    max_reasoning_tokens: int = 1024

    # The style target: the reference model's logits, times `1 + sharpening`, plus `tilt` nats for a unit of reward
    tilt: float = 6.0
    sharpening: float = 0.25

    # Adapter scaling, after the last round
    check_prompts: int = 24
    check_samples: int = 2
    larger_scales: tuple[float, ...] = (1.3, 1.6, 2.0)  # tried only for a style
    smaller_scales: tuple[float, ...] = (0.75, 0.5)
    max_loss_increase: float = 0.35  # of the replies under the reference model, in nats a token

    def get_max_prompts(self, needs_judge: bool) -> int:
        return self.max_judged_prompts if needs_judge else self.max_prompts

    def to_warm_start_settings(self, settings: Settings) -> Settings:
        """Return the settings of the SFT run on the demonstrations, for a job with `settings`."""
        return replace(
            settings,
            method="sft",
            epochs=self.warm_start_epochs,
            learning_rate=settings.learning_rate * self.warm_start_rate_factor,
            batch_size=self.warm_start_batch_size,
        )

    def to_rule_settings(self, settings: Settings, has_questions: bool = False) -> Settings:
        """Return the settings of the on-policy rounds against rules, for a job with `settings`."""
        return replace(
            settings,
            epochs=self.judged_rule_rounds if has_questions else self.rule_rounds,
            learning_rate=settings.learning_rate * self.rule_rate_factor,
            batch_size=self.rule_batch_size,
            samples=self.rule_samples,
        )


DEFAULT_CONFIG = ImproveConfig()
