import json
import shutil

import pytest

from tests.support.fake_host import FakeHost


@pytest.fixture
def doctor(provision, tmp_path):
    """Runs `provision doctor --json`, checks that the exit code follows the checks, and gives them by name."""
    provision.env["HOME"] = tmp_path

    def run(*words, **options):
        result = provision("doctor", "--json", *words, code=None, **options)
        assert result.stdout, result.stderr
        checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
        assert bool(result.returncode) == any(check["status"] == "fail" for check in checks.values())
        assert all(check["fix"] for check in checks.values() if check["status"] in ("warn", "fail"))
        return Checks(checks)

    return run


class Checks(dict):
    def expect(self, name, status, words=""):
        check = self[name]
        assert check["status"] == status and words in f"{check['found']}\n{check['fix']}", check

    @property
    def problems(self):
        return {name for name, check in self.items() if check["status"] in ("warn", "fail")}


@pytest.fixture
def new_host(tmp_path):
    def make(preset, nics=True):
        host = FakeHost(tmp_path / preset, preset).add_system_software()
        if not nics:
            for folder in ("sys/class/infiniband", "sys/module", "dev/infiniband"):
                shutil.rmtree(host.root.path / folder, ignore_errors=True)
        return host

    return make
