import os

import pytest

from rvit_deploy.utils import usable_cores, usable_memory_bytes

V1 = "4:cpu,cpuacct:/pod\n3:memory:/pod\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/pod/box\n", {"pod/cpu.max": "200000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("groups", "name", "text", "expected"),
    [
        ("0::/pod/box\n", "pod/memory.max", "1048576\n", 1 << 20),
        ("0::/\n", "memory.max", "max\n", 1 << 30),
        (V1, "memory/pod/memory.limit_in_bytes", "2097152\n", 1 << 21),
        (V1, "memory/memory.limit_in_bytes", "9223372036854771712\n", 1 << 30),
    ],
)
def test_the_least_of_the_memory_and_its_limits(tmp_path, monkeypatch, groups, name, text, expected):
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 15)
    for path, content in ((tmp_path / "sys/fs/cgroup" / name, text), (tmp_path / "proc/self/cgroup", groups)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    assert usable_memory_bytes(tmp_path) == expected
