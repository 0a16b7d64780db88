import pytest

from tests.support.documents import write_articles
from webapp.documents import actions
from webapp.documents.options import ImportOptions


@pytest.fixture
def articles(tmp_path):
    return write_articles(tmp_path / "help")


@pytest.fixture
def import_paths(run_jobs):
    """Imports into the collection "kb", and returns the finished job."""

    def run(*paths, **options):
        actions.start_import(ImportOptions(name="kb", **options), paths)
        [job] = run_jobs()
        return job

    return run
