"""Improve's on-policy stage: rounds against a team's rules, against a style fitted to its rankings, or both."""

MIN_RANKINGS = 10  # With fewer, cross-validation cannot tell a preference from chance.
