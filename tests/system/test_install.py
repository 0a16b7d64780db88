"""The built distribution works outside the checkout. Its dependencies are those of the running environment."""

import re
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.support.requirements import require_program
from tests.support.site import ROOT, Site

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def from_wheel(directory):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", directory, ROOT], check=True)
    return str(next(directory.glob("*.whl")))


def from_git(directory):
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    git = [require_program("git"), "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "All"]:
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{directory}"


@pytest.mark.parametrize("build", [from_wheel, from_git])
def test_serve_finds_its_templates_and_static_files(tmp_path, build):
    target = tmp_path / "installed"
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--no-compile", "--target", target, build(tmp_path / "source")], check=True
    )
    with Site(tmp_path / "home", migrate=build is from_wheel, PYTHONPATH=str(target)).serve() as site:
        where = [target / "bin/whetstone", "diffsettings"]
        assert str(target / "webapp/assets") in subprocess.check_output(where, env=site.environment, text=True)
        assert "Create the first admin" in httpx.get(site.read_first_admin_link()).text
        for name in "base.css", "django_htmx/htmx-2.min.js":
            assert httpx.get(f"{site.url}/static/{name}").status_code == 200


@pytest.mark.parametrize(("has_gpu", "sources_with_it", "tries"), [(True, "*", 0), (False, "*", 1), (False, "none", 2)])
def test_run_takes_the_cpu_build_of_torch_where_it_can_and_there_is_no_gpu(tmp_path, has_gpu, sources_with_it, tries):
    """Stand-ins take the place of every program, so nothing is fetched."""
    for name in "run", "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    pip = f'echo "$*" >> calls; case "$*" in show*) exit 1;; {sources_with_it}) ;; *+cpu*) exit 1;; esac'
    scripts = {"pip": pip, "python": "", "whetstone": "echo ran", "uname": "echo Linux"} | (
        {"nvidia-smi": ""} if has_gpu else {}
    )
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    for name in "bash", "dirname", "cat", "cksum", "grep", "tee":
        (programs / name).symlink_to(require_program(name))
    assert subprocess.check_output(["./run"], cwd=tmp_path, env={"PATH": str(programs)}, text=True) == "ran\n"
    calls = (tmp_path / "calls").read_text().splitlines()
    assert sum("+cpu" in call for call in calls) == tries and "--editable" in calls[-1]


def test_compose_passes_on_every_setting():
    read = {*re.findall(r'env\.\w+\("([A-Z_0-9]+)"', (ROOT / "webapp/settings.py").read_text())}
    expected = read - {"WHETSTONE_DEBUG", "BROKER_URL"} | {"ENGINE_MEMORY_GB", "WHETSTONE_CACHE_TOKENS", "VLLM_COMMAND"}
    assert expected <= {*re.findall(r"^    ([A-Z_0-9]+):", (ROOT / "deploy/compose.yaml").read_text(), re.MULTILINE)}
