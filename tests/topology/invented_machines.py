"""Machines made for a test: by a rule for each pair, or at random."""

from itertools import combinations

from provisioner.topology.model import PCIE_CLOSENESS, Gpu, Link, Machine, Nic

PCIE_LABELS = list(PCIE_CLOSENESS)


def nvlink(count, **facts):
    return Link(nvlinks=count, nvlink_gb_s=25.0 * count, **facts)


def pcie(label, **facts):
    return Link(pcie=label, **facts)


def machine_of(size, link_of=lambda a, b: pcie("PHB"), gpu_of=lambda index: {}, **facts):
    return Machine(
        source="the test machine",
        simulated=True,
        gpus=tuple(Gpu(index, f"GPU-{index}", **gpu_of(index)) for index in range(size)),
        links={(a, b): link_of(a, b) for a, b in combinations(range(size), 2)},
        **facts,
    )


def random_machine(rng, size):
    """A tree, a tree with a few odd links, or no order at all, with its GPUs numbered at random."""
    seat = rng.sample(range(size), size)
    speeds_known = rng.random() < 0.7

    def any_link():
        if rng.random() < 0.5:
            return pcie(rng.choice([*PCIE_LABELS, None]), p2p=rng.choice([True, True, None, False]))
        count = rng.choice([1, 2, 4])
        speed = count * rng.choice([20.0, 25.0]) if speeds_known else None
        return Link(count, speed, switched=rng.random() < 0.3, pcie=rng.choice(PCIE_LABELS))

    widths = [rng.choice([1, 2]), rng.choice([2, 3, 4]), rng.choice([4, 6, 8]), size]
    levels = [any_link() for _ in widths]
    disorder = rng.choice([0, 0, 0.05, 0.3, 1])

    def link_of(a, b):
        if rng.random() < disorder:
            return any_link()
        return next(link for w, link in zip(widths, levels, strict=True) if seat[a] // w == seat[b] // w)

    names = rng.choice([[None], ["A"], ["A"], ["A", "A", "B", None]])
    node_width = rng.choice([None, 2, 3, 4])

    def gpu_of(index):
        nodes = {seat[index] // node_width} if node_width else set()
        if rng.random() < 0.05:
            nodes.add(rng.randrange(3))
        return {"name": rng.choice(names), "numa": tuple(sorted(nodes))}

    nics = tuple(Nic(f"mlx5_{number}") for number in range(rng.choice([0, 0, 1, 3])))
    paths = {(gpu, nic.name): rng.choice(["PIX", "PHB", "SYS"]) for gpu in range(size) for nic in nics}
    return machine_of(size, link_of, gpu_of, nics=nics, nic_paths=paths)
