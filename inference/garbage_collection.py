"""The garbage collector's settings for a process that imports torch and transformers, or migrates the database."""

import gc

# At Python's defaults, collections take a third of the time of those imports, and a quarter of migrating.
THRESHOLDS = 10_000, 10, 20


def reduce_collection_frequency() -> None:
    gc.set_threshold(*THRESHOLDS)
