"""Parts that a test needs and a machine may lack: it is skipped with the reason, and under CI=true it fails."""

import importlib.util
import os
import shutil

import pytest

from inference.errors import Refused
from inference.protocol import ModelSource
from inference.sources import fetch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def skip_or_fail(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name, directories=()):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, directories)])
    return shutil.which(name, path=path) or skip_or_fail(f"{name} is not installed")


def require_module(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else skip_or_fail(f"{name} is not installed")


def require_model(name=SMALL_MODEL):
    """The directory of a real model from the hub."""
    try:
        return fetch(ModelSource(location=name))
    except Refused as error:
        return skip_or_fail(str(error))
