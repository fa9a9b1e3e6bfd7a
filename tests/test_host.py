import pytest

from nemo_inference.host import usable_cores, usable_memory

V2 = {"proc/self/cgroup": "0::/job/step\n", "job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/job\n2:memory:/job\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}


def lay_out(root, files):
    for name, text in files.items():
        path = root / name if name.startswith("proc") else root / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return usable_cores(root), usable_memory(root)


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"job/cpu.max": "50000 100000", "job/memory.max": "4096"},
        V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "100000", "memory/job/memory.limit_in_bytes": "4096"},
    ],
)
def test_a_control_group_s_limits_apply(tmp_path, files):
    assert lay_out(tmp_path, files) == (1, 4096)


@pytest.mark.parametrize("files", [V2, V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}])
def test_a_group_without_limits_changes_nothing(tmp_path, files):
    assert lay_out(tmp_path / "none", {}) == lay_out(tmp_path, files)
