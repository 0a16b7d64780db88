import os
import time

from inference import file_cache


def test_the_least_recently_used_entries_go_first_and_one_in_use_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("WHETSTONE_HOME", str(tmp_path))

    def download(directory):
        directory.mkdir()
        (directory / "file").write_bytes(bytes(1000))

    directories = {}
    for hours in 0, 2, 3, 31 * 24:
        directories[hours] = file_cache.get_or_download(str(hours), "key", download)
        os.utime(directories[hours].with_suffix(".key"), (0, time.time() - 3600 * hours))
    for limit_bytes, expected in (10_000, [0, 2, 3]), (2500, [0, 2]), (1, [0]):
        monkeypatch.setenv("FILE_CACHE_GB", str(limit_bytes / 2**30))
        file_cache.enforce_limits()
        assert [hours for hours, directory in directories.items() if directory.exists()] == expected
