"""A program that reads a `ModelSource` as JSON and prints its architecture, for a process that must not load torch."""

import json
import sys
from dataclasses import asdict

from inference.errors import Refused
from inference.garbage_collection import reduce_collection_frequency
from inference.protocol import ModelSource

if __name__ == "__main__":
    reduce_collection_frequency()
    from inference.llm.loading import measure

    try:
        print(json.dumps(asdict(measure(ModelSource.model_validate_json(sys.stdin.read())))))
    except Refused as error:
        sys.exit(str(error))
