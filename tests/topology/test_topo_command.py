"""`provision topo`, run as a user runs it."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest


@pytest.fixture
def provision(tmp_path):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PROVISION_", "CUDA_", "FORCE_"))}
    settings = {"PROVISION_STATE_DIR": str(tmp_path / "state"), "PROVISION_TOPOLOGY": "dgx-1v"}

    def run(*words, code=0, stdin=None, **variables):
        result = subprocess.run(
            [sys.executable, "-m", "provisioner", *words],
            env=inherited | settings | variables,
            cwd=tmp_path,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


def test_the_matrix_is_plain_text_in_a_pipe(provision):
    text = provision("topo").stdout
    assert text.startswith("dgx-1v (simulated)\n")
    assert "GPU0 X NV1 NV1 NV2 NV2 SYS SYS SYS" in " ".join(text.split())
    assert "\x1b" not in text


def test_the_json_loads_again_even_with_a_chosen_set(provision):
    saved = provision("topo", "--json", "--gpus", "8", "--pattern", "ring").stdout
    first = json.loads(saved)
    again = json.loads(provision("topo", "--json", "--topology", "-", stdin=saved).stdout)
    assert (first["format"], first["chosen"]) == (1, [0, 3, 2, 1, 5, 6, 7, 4])
    assert (again["links"], again["nics"]) == (first["links"], first["nics"])
    assert "chosen" not in again


def test_pictures_go_to_files_or_standard_output(provision, tmp_path):
    assert provision("topo", "--svg", "a.svg", "--dot", "a.dot", PATH="").stdout == ""
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert provision("topo", "--svg", "-").stdout == (tmp_path / "a.svg").read_text()
    assert provision("topo", "--dot").stdout == (tmp_path / "a.dot").read_text()


def test_a_lease_is_shown_and_steers_the_highlighted_set(provision):
    provision("--gpu-ids", "0", "--name", "training", "--time", "5m")
    try:
        text = provision("topo", "--gpus", "4").stdout
        assert "Chosen: GPUs 4-7, weakest link NV1" in text
        assert "GPU 0: leased by " in text
        assert "(training)" in text
        assert "Chosen: GPUs 3,0, weakest link NV2" in provision("topo", "--gpu-ids", "3,0").stdout
        assert "training" in provision("topo", "--gpus", "8", code=75).stderr
    finally:
        provision("release", "training")


def test_the_machine_is_shown_even_if_the_leases_cannot_be_read(provision, tmp_path):
    (tmp_path / "state").write_text("not a folder")
    result = provision("topo")
    assert "leases are not shown" in result.stderr
    assert "NV2" in result.stdout
    assert provision("topo", "--quiet").stderr == ""


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--svg", "missing/a.svg"], 2, "--svg: cannot write 'missing/a.svg': No such file"),
        (["--json", "--dot"], 2, "only one of"),
        (["--pattern", "ring"], 2, "add --gpus"),
        (["--gpu-ids", "9"], 2, "no GPU '9'"),
        (["--gpus", "0"], 2, "whole number"),
        (["--gpus", "9"], 125, "has only 8"),
    ],
)
def test_refusals(provision, words, code, cause):
    result = provision("topo", *words, code=code)
    assert cause in result.stderr
    assert result.stdout == ""
