"""The rules of docs/selection.md, written out plainly and sharing no code with the product."""

from collections import Counter
from fractions import Fraction
from itertools import combinations, permutations

CLOSENESS = {"PIX": 4, "PXB": 3, "PHB": 2, "NODE": 1, "SYS": 0}


class Judge:
    def __init__(self, machine, free):
        self.machine = machine
        self.free = set(free)
        self.by_speed = all(link.nvlink_gb_s for link in machine.links.values() if link.nvlinks)

    def best_set(self, count, candidates, allowed=lambda link: True):
        sets = [s for s in combinations(sorted(candidates), count) if all(map(allowed, self.links(s)))]
        return max(sets, key=self.rank_set, default=None)

    def best_ring_rank(self, count, candidates, allowed=lambda link: True):
        return max(
            (
                max(self.rank_links_of_ring((gpus[0], *rest)) for rest in permutations(gpus[1:]))
                + self.later_rules(gpus)
                for gpus in combinations(sorted(candidates), count)
                if all(map(allowed, self.links(gpus)))
            ),
            default=None,
        )

    def rank_set(self, gpus):
        return self.rank_links_of_set(gpus) + self.later_rules(gpus)

    def rank_ring(self, ring):
        return self.rank_links_of_ring(ring) + self.later_rules(sorted(ring))

    def rank_links_of_set(self, gpus):
        links = self.links(gpus)
        return self.one_model(gpus), self.weakest(links), self.total_nvlink(gpus), self.closeness(links)

    def rank_links_of_ring(self, ring):
        links = [self.machine.link(gpu, ring[place - 1]) for place, gpu in enumerate(ring)]
        return self.one_model(ring), self.weakest(links), sum(map(self.amount, links)), self.closeness(links)

    def later_rules(self, gpus):
        left = sorted(self.free - set(gpus))
        nearest = [self.nearest_nics(gpu) for gpu in gpus]
        rivals = Counter(names for _, names in nearest)
        return (
            -len(set().union(*map(self.nodes, gpus))),
            self.total_nvlink(left),
            [
                sum(link.label == label for link in self.links(left))
                for label in ("PIX", "PXB", "PHB", "NODE")
            ],
            sum(bool(self.nodes(a) & self.nodes(b)) for a, b in combinations(left, 2)),
            sum(nearness for nearness, _ in nearest),
            sum(min(len(names), wanting) for names, wanting in rivals.items()),
            [-gpu for gpu in gpus],
        )

    def links(self, gpus):
        return [self.machine.link(a, b) for a, b in combinations(gpus, 2)]

    def nodes(self, gpu):
        return set(self.machine.gpu(gpu).numa)

    def one_model(self, gpus):
        return len({self.machine.gpu(gpu).name for gpu in gpus} - {None}) <= 1

    def amount(self, link):
        return Fraction(link.nvlink_gb_s if self.by_speed else link.nvlinks) if link.nvlinks else 0

    def weakest(self, links):
        return min(
            ((self.amount(k), 0 if k.nvlinks else CLOSENESS.get(k.pcie, -1)) for k in links), default=()
        )

    def total_nvlink(self, gpus):
        return sum(Fraction(self.amount(k), len(gpus) - 1 if k.switched else 1) for k in self.links(gpus))

    def closeness(self, links):
        return sum(CLOSENESS.get(link.pcie, 0) for link in links if not link.nvlinks)

    def nearest_nics(self, gpu):
        nearness = {nic.name: CLOSENESS[self.machine.nic_paths[gpu, nic.name]] for nic in self.machine.nics}
        best = max(nearness.values(), default=0)
        return best, frozenset(name for name, near in nearness.items() if near == best)
