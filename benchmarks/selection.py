"""How long selection takes, beside a plain loop over every subset. Times are CPU time."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from itertools import combinations

from provisioner.topology.model import PCIE_CLOSENESS, Gpu, Link, Machine, Nic
from provisioner.topology.selection import select_gpus

REPEATS = 25


def bridged_pairs() -> Machine:
    """16 cards on two sockets, with an NVLink bridge across each two neighbours."""
    gpus = tuple(Gpu(index, f"GPU-{index}", "A6000", numa=(index // 8,)) for index in range(16))
    links = {
        (a, b): Link(4, 51.75, pcie="NODE") if a // 2 == b // 2 else Link(pcie=_across(gpus[a], gpus[b]))
        for a, b in combinations(range(16), 2)
    }
    return Machine("bridged pairs", True, gpus, links=links)


def fabric() -> Machine:
    """72 GPUs on one NVSwitch fabric, two to a NUMA node, each with a NIC of its own."""
    gpus = tuple(Gpu(index, f"GPU-{index}", "GB200", numa=(index // 2,)) for index in range(72))
    nics = tuple(Nic(f"mlx5_{gpu.index}", numa=gpu.numa) for gpu in gpus)
    links = {
        (a.index, b.index): Link(18, 828.0, switched=True, pcie=_across(a, b))
        for a, b in combinations(gpus, 2)
    }
    paths = {
        (gpu.index, nic.name): "PIX" if gpu is beside else _across(gpu, beside)
        for gpu in gpus
        for beside, nic in zip(gpus, nics, strict=True)
    }
    return Machine("fabric", True, gpus, nics, links, paths)


def _across(a: Gpu, b: Gpu) -> str:
    return "NODE" if a.numa == b.numa else "SYS"


def plain_loop(machine: Machine, free: Sequence[int], count: int) -> tuple[int, ...]:
    """Sums a ready table over each subset's pairs, which is less than selection has to do."""
    links = [[machine.link(a.index, b.index) for b in machine.gpus] for a in machine.gpus]
    score = [[100 * (k.nvlinks or 0) + PCIE_CLOSENESS.get(k.pcie or "", 0) for k in row] for row in links]
    best: tuple[int, ...] = ()
    best_total = -1
    for subset in combinations(free, count):
        total = 0
        for a, b in combinations(subset, 2):
            total += score[a][b]
        if total > best_total:
            best, best_total = subset, total
    return best


def least_cpu_ms(*tasks: Callable[[], object]) -> list[float]:
    """The tasks take turns, so that a busy spell on the machine slows them all alike."""
    times: list[list[float]] = [[] for _ in tasks]
    for _ in range(REPEATS):
        for task, samples in zip(tasks, times, strict=True):
            started = time.process_time()
            task()
            samples.append(1000 * (time.process_time() - started))
    return [min(samples) for samples in times]


def main() -> bool:
    pairs, rack = bridged_pairs(), fabric()
    free_in_pairs = [index for index in range(16) if index != 5]
    free_in_rack = [index for index in range(72) if index % 9 != 4]
    exact = select_gpus(rack, 32, free=free_in_rack).optimal
    loop, of_pairs, of_rack = least_cpu_ms(
        lambda: plain_loop(pairs, free_in_pairs, 7),
        lambda: select_gpus(pairs, 7, free=free_in_pairs),
        lambda: select_gpus(rack, 32, free=free_in_rack),
    )
    print(f"Selection: CPU time, least of {REPEATS} runs")
    print(f"{'plain loop, 7 of 15':34}{loop:6.2f} ms")
    holds = True
    for name, taken, target, valid in (
        ("7 of 15 free, 16 in bridged pairs", of_pairs, 0.25, True),
        ("32 of 64 free, 72 on one fabric", of_rack, 1.0, exact),
    ):
        met = valid and taken <= target * loop
        holds &= met
        verdict = "met" if met else "MISSED"
        print(f"{name:34}{taken:6.2f} ms  {taken / loop:.2f} of the loop (target {target:.2f}): {verdict}")
    return holds


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
