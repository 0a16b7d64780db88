"""Code that is named by a string, so that start-up need not load it, is hidden from mypy and import-linter."""

import ast
import pkgutil
import re

import pytest
from django.apps import apps

from tests.support.site import ROOT
from webapp.accounts.personal import DATA_HANDLERS
from webapp.api.registry import ROUTERS
from webapp.datasets.curation import benchmarks
from webapp.http.pages import PANELS, STEPS
from webapp.jobs.kinds import KINDS
from webapp.runtime.sweeper import SWEEPS

PACKAGES = "annotate", "evaluation", "inference", "training", "webapp"
DOTTED = re.compile(rf"({'|'.join(PACKAGES)})(\.\w+)+")


@pytest.fixture(scope="module")
def nodes():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if "migrations" not in path.parts]
    return [(path.relative_to(ROOT), node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def iter_registered_names():
    yield from (function for kind in KINDS.values() for function in (kind.function, kind.outcome))
    yield from (function for panels in PANELS.values() for _, function in panels)
    yield from (function for functions in DATA_HANDLERS.values() for function in functions)
    yield from (step.achieved for step in STEPS)
    yield from (*SWEEPS, *ROUTERS.values(), *benchmarks._functions.values())


def test_every_dotted_name_resolves(nodes):
    """Those in the registries, and any other string in the source that looks like one."""
    written = {node.value for _, node in nodes if isinstance(node, ast.Constant) and DOTTED.fullmatch(str(node.value))}
    other_meanings = {*KINDS, *(model._meta.label for model in apps.get_models())}
    names = {name for name in iter_registered_names() if name and DOTTED.fullmatch(name)} | written - other_meanings
    assert len(names) > 50
    for name in names:
        pkgutil.resolve_name(name)


def test_no_import_is_hidden_from_the_layers(nodes):
    """`import_string` is for names that come from a registry. Where the name is known, an import states the edge."""
    hidden = [
        f"{path}:{node.lineno}"
        for path, node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("import_string", "import_module"))
        and isinstance(node.args[0], ast.Constant)
    ]
    assert not hidden
