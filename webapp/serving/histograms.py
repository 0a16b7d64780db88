"""Durations as sparse histograms with logarithmic buckets, which can be added together and stored as JSON."""

import math
from collections.abc import Mapping

Histogram = Mapping[str, int]  # a bucket's index, as text, to its count
BUCKETS_PER_DOUBLING = 4
MIN_SECONDS = 0.001


def get_bucket(seconds: float) -> str:
    return str(math.ceil(BUCKETS_PER_DOUBLING * math.log2(max(seconds, MIN_SECONDS) / MIN_SECONDS)))


def get_upper_bound(bucket: float) -> float:
    """Return the longest duration in `bucket`, in seconds."""
    return MIN_SECONDS * 2 ** (bucket / BUCKETS_PER_DOUBLING)


def accumulate_counts(histogram: Histogram) -> list[tuple[int, int]]:
    """Return (bucket, the count up to and including it), shortest first."""
    cumulative, total = [], 0
    for bucket in sorted(histogram, key=int):
        total += histogram[bucket]
        cumulative.append((int(bucket), total))
    return cumulative


def compute_quantile(histogram: Histogram, fraction: float) -> float | None:
    """Return the middle of the bucket that holds the quantile, which is within 9% of it. None without any count."""
    rank = fraction * sum(histogram.values())
    return next(
        (get_upper_bound(bucket - 0.5) for bucket, count in accumulate_counts(histogram) if count >= rank), None
    )
