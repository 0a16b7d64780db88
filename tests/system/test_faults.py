"""Under load, nothing acknowledged is lost or doubled, nothing stays unfinished, and nobody has to step in."""

import errno
import os
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.support.load import Load
from tests.support.requirements import skip_or_fail
from tests.support.servers import wait_until
from tests.support.site import CORPUS, Site, create_database
from tests.support.visitors import Visitor

SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.support.probe"}


def test_each_process_is_killed_in_turn(tmp_path, mock_endpoint):
    with Site(tmp_path / "home", **SETTINGS).serve() as site, Load(site, mock_endpoint) as load:
        for role in "worker", "web", "engine":
            load.start_job()
            victim = site.find_process(role)
            jobs = victim.children()
            victim.kill()
            wait_until(lambda: (new := site.find_process(role)) and new.pid != victim.pid)  # noqa: B023
            wait_until(lambda: not [j for j in jobs if j.is_running() and j.status() != psutil.STATUS_ZOMBIE])  # noqa: B023
            load.wait_for_recovery()
        site.processes[0].kill()
        wait_until(lambda: not site.is_healthy())
        site.serve()
        load.wait_for_recovery()
        load.assert_nothing_is_lost_or_doubled()
        (tmp_path / "pets.txt").write_text(CORPUS)
        site.run_command("ngram", "train", "pets", tmp_path / "pets.txt")
        assert Visitor(site, "user-1").send_chat("pets", "The cat").status in ("done", "length")


def test_redis_and_postgres_restart(tmp_path, mock_endpoint, postgres, redis):
    services = {"DATABASE_URL": create_database(postgres.url), "REDIS_URL": redis.url}
    with Site(tmp_path / "home", **SETTINGS, **services).serve() as site, Load(site, mock_endpoint) as load:
        for service in redis, postgres:
            load.start_job()
            service.stop()
            time.sleep(3)
            service.start()
            load.wait_for_recovery()
        load.start_job()
        load.assert_nothing_is_lost_or_doubled()
        assert not [refusal for refusal in load.refusals if "Something went wrong" in refusal]


@contextmanager
def create_small_disk(directory):
    directory.mkdir()
    root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    try:
        subprocess.run([*root, "mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", directory], check=True)
    except (OSError, subprocess.CalledProcessError):
        skip_or_fail("mounting a small disk needs root")
    try:
        yield directory
    finally:
        subprocess.run([*root, "umount", "--lazy", directory], check=True)


def test_the_disk_fills_up(tmp_path, mock_endpoint):
    with create_small_disk(tmp_path / "disk") as disk:
        site = Site(disk / "home", **SETTINGS)
        site.log = tmp_path / "log"
        with site.serve(), Load(site, mock_endpoint) as load:
            load.start_job()
            with pytest.raises(OSError) as full, (disk / "ballast").open("wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(2**20))
            assert full.value.errno == errno.ENOSPC
            wait_until(lambda: any("disk is full" in refusal for refusal in load.refusals), 180)
            time.sleep(3)
            (disk / "ballast").unlink()
            load.wait_for_recovery()
            load.assert_nothing_is_lost_or_doubled()
            assert not [refusal for refusal in load.refusals if "Something went wrong" in refusal]
