"""Settings: none is misread, and none is passed over in silence."""

import os
import re
from pathlib import Path

import pytest

from lossd.cpu_quota import cpu_quota
from lossd.settings import ListeningSettings, Settings
from lossd_client.errors import InvalidError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def read(monkeypatch):
    def settings(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return ListeningSettings()

    return settings


def test_the_operations_page_lists_every_setting_with_its_default():
    listed = dict(re.findall(r"^\| `LOSSD_(\w+)` \| (.*?) \|", (ROOT / "docs/operations.md").read_text(), re.MULTILINE))
    for name, field in Settings.model_fields.items():
        shown = listed[name.upper()]
        if field.default is None:
            assert not shown.startswith("`"), name
        else:
            assert getattr(Settings(**{name: shown.strip("`")}), name) == field.default, name


def test_every_slip_of_one_key_in_a_name_is_caught(read):
    for name in ("LOSSD_TOKEN", "LOSSD_STORE", "LOSSD_MAX_BODY", "LOSSD_PLUGINS"):
        for at in range(len(name) - 1):
            head, letter, tail = name[:at], name[at], name[at + 1 :]
            for slip in {head + tail, head + letter * 2 + tail, head + "Q" + tail, head + tail[0] + letter + tail[1:]}:
                if slip != name:
                    with pytest.raises(InvalidError, match=f"{slip} is not a setting .*{name}"):
                        read(**{slip: "secret"})


@pytest.mark.parametrize("name", ["LOSSD_API_TOKEN", "LOSSD_STORE_PATH", "LOSSD_MEMORY", "lossd_ulr", "LOSSD-TOKEN"])
def test_a_name_with_a_word_more_or_less_is_caught(read, name):
    with pytest.raises(InvalidError, match="did you mean"):
        read(**{name: "1"})


def test_the_variables_of_kubernetes_and_of_other_programs_are_no_slips(read):
    variables = {"LOSSD_IMAGE": "a", "LOSSD_VERSION": "1", "LOSS_WEIGHT": "2", "HF_TOKEN": "a", "lossd_workers": "3"}
    for service in ("LOSSD", "LOSSD_GPU", "LOSSD_STORE"):
        variables |= {f"{service}_{name}": "tcp://10.0.0.1:80" for name in ("PORT", "PORT_80_TCP")}
        variables |= {f"{service}_{name}": "80" for name in ("SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP_PORT")}
        variables |= {f"{service}_{name}": "10.0.0.1" for name in ("SERVICE_HOST", "PORT_80_TCP_ADDR")}
    settings = read(**variables)
    assert (settings.port, settings.workers) == (8000, 3)


def test_no_variable_that_the_manual_names_is_taken_for_a_slip(monkeypatch):
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name in re.findall(r"LOSSD_[A-Z0-9_]*[A-Z]\b", page.read_text()):
            monkeypatch.setenv(name, "1")
    assert not list(Settings.misspelt_variables())


@pytest.mark.parametrize("name", Settings.model_fields)
def test_an_empty_value_is_not_the_default(read, name):
    for empty in ("", " "):
        with pytest.raises(InvalidError, match=f"^LOSSD_{name.upper()} is empty$"):
            read(**{f"LOSSD_{name.upper()}": empty})


def test_listening_beyond_loopback_needs_a_token_or_leave_to_do_without(read):
    with pytest.raises(InvalidError, match=r"LOSSD_TOKEN.*--no-auth"):
        read(LOSSD_HOST="0.0.0.0")
    assert read(LOSSD_HOST="0.0.0.0", LOSSD_NO_AUTH="true", LOSSD_TOKEN="").token is None


def test_all_bad_settings_are_told_at_once_and_without_their_values(cli, monkeypatch):
    bad = {
        "TOKNE": "hunter2",
        "STORE": "",
        "MAX_BODY": "hunter2",
        "DEVICE": "hunter2",
        "ALLOWED_ORIGINS": "http://a:hunter2@b",
    }
    for name, value in bad.items():
        monkeypatch.setenv(f"LOSSD_{name}", value)
    ran = cli("serve", "--workers", 0, "--log-level", "loud")
    assert ran.status == 2 and ran.err.count("\n") == 1 and "hunter2" not in ran.err
    assert all(f"LOSSD_{name} " in ran.err for name in (*bad, "WORKERS", "LOG_LEVEL"))


def test_sizes_are_read_as_people_and_kubernetes_write_them():
    sizes = {"512Mi": 2**29, "1.5Gi": 3 * 2**29, "2 GiB": 2**31, "500M": 5e8, "10kB": 1e4, "129e6": 129e6, "7": 7}
    assert {text: Settings(max_body=text).max_body for text in sizes} == sizes
    for text in ("1,5GB", "1 000", "2GB each", "-1", "0", "Mi"):
        with pytest.raises(InvalidError, match="LOSSD_MAX_BODY"):
            Settings(max_body=text)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/the/hosts/name/for/it", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "300000 100000", "c/cpu.max": "1 1"}, 3),
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "max 100000", "a.slice/cpu.max": "4 1"}, 4),
        ("3:cpu,cpuacct:/a\n2:cpuset:/b", {"cpu/a/cpu.cfs_quota_us": "300\n", "cpu/a/cpu.cfs_period_us": "100\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_cores_are_counted_within_the_quota_of_every_enclosing_cgroup(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in (
        {f"sys/fs/cgroup/{n}": text for n, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
