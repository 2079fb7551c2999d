"""What a launch costs, beside importing networkx, the MPI launchers and `docker run`. Wall time, medians."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import PROVISION, judge, median_ms, note, scratch_state
from tests.support.engines import HOST_USERLAND, private_docker

ROUNDS = 21
JOB = [PROVISION, "--gpus", "4", "--nvshmem", "-n", "4"]
LAUNCHERS = {
    "Hydra": ["mpiexec.hydra", "-np", "4", "true"],
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", "4", "true"],
}


def main() -> bool:
    with scratch_state() as folder:
        return all([on_the_host(folder), in_a_container(folder)])


def on_the_host(folder: Path) -> bool:
    commands = {
        "import": [sys.executable, "-c", "import networkx"],
        "launch": [*JOB, "--", "true"],
        "help": [PROVISION, "--help"],
    }
    # The launchers listen on every interface, so they get a network of their own.
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    present = {name: [*isolate, *words] for name, words in LAUNCHERS.items() if shutil.which(words[0])}
    times = median_ms({**commands, **present, "isolation": [*isolate, "true"]}, ROUNDS, folder)
    note('python -c "import networkx"', times["import"])
    for name in LAUNCHERS:
        if name in times:
            note(f"{name}: mpirun -np 4 true", times[name] - times["isolation"])
        else:
            print(f"{name} is not installed, so it is left out.")
    results = [
        judge("provision --gpus 4 --nvshmem -n 4 -- true", times["launch"], 1.6 * times["import"], "ms"),
        judge("  its peak memory, with the keeper's", peak_megabytes(folder), 80, "MB"),
        judge("provision --help", times["help"], 0.6 * times["import"], "ms"),
    ]
    return all(results)


def peak_megabytes(folder: Path) -> float:
    script = '[ $RANK != 3 ] || cat /proc/$PPID/status /proc/$(cut -d" " -f4 /proc/$PPID/stat)/status'
    text = subprocess.run([*JOB, "--", "sh", "-c", script], cwd=folder, capture_output=True, text=True).stdout
    keeper, front = map(int, re.findall(r"VmHWM:\s*([0-9]+)", text))
    return (keeper + front) * 1024 / 1e6


def in_a_container(folder: Path) -> bool:
    if os.geteuid() != 0 or not all(map(shutil.which, ("dockerd", "docker", "busybox"))):
        print("The container rows need root, Docker and busybox, so they are left out.")
        return True
    with private_docker() as engine:
        os.environ.update(engine.env)
        commands = {
            "docker": ["docker", "run", "--rm", "--network", "host", *HOST_USERLAND, "python", "true"],
            "host": [*JOB, "--", "true"],
            "import": [sys.executable, "-c", "import aiodocker"],
            "once": [*JOB[:-2], "--image", "python", *HOST_USERLAND, "--", "true"],
            "pes": [*JOB, "--image", "python", *HOST_USERLAND, "--", "true"],
        }
        times = median_ms(commands, ROUNDS, folder)
    note("docker run --rm --network host IMAGE true", times["docker"])
    note("our host launch", times["host"])
    note('python -c "import aiodocker"', times["import"])
    budget = times["docker"] + times["host"] + times["import"]
    results = [
        judge("provision --gpus 4 --nvshmem --image IMAGE -- true", times["once"], budget, "ms"),
        judge("provision --gpus 4 --nvshmem -n 4 --image IMAGE -- true", times["pes"], budget, "ms"),
    ]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
