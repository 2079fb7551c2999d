import pytest

from provisioner.topology.load import PRESET_NAMES, load_topology
from tests.support.needs import need_shared
from tests.topology.samples import labels, uuids


@pytest.mark.parametrize(
    ("name", "gpus", "nics", "nvlinks_of_a_gpu", "switched"),
    [
        ("dgx-1v", 8, 4, 6, False),
        ("dgx-2", 16, 8, 6, True),
        ("dgx-a100", 8, 8, 12, True),
        ("dgx-h100", 8, 8, 18, True),
        ("gb200", 4, 4, 18, True),
        ("pcie-pairs", 8, 0, 4, False),
        ("pcie-8", 8, 2, 0, False),
    ],
)
def test_every_gpu_has_its_models_links(name, gpus, nics, nvlinks_of_a_gpu, switched):
    machine = load_topology(name)
    assert (len(machine.gpus), len(machine.nics), machine.simulated) == (gpus, nics, True)
    for gpu in machine.gpus:
        counts = [link.nvlinks for pair, link in machine.links.items() if gpu.index in pair]
        assert (min if switched else sum)(counts) == nvlinks_of_a_gpu
    assert {link.switched for link in machine.links.values()} == {switched}


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_a_preset_is_complete_and_consistent(name):
    machine = load_topology(name)
    bus_ids = [gpu.bus_id for gpu in machine.gpus]
    assert bus_ids == sorted(bus_ids)
    bus_ids += [nic.bus_id for nic in machine.nics]
    bus_ids += {bridge for device in (*machine.gpus, *machine.nics) for bridge in device.bridges}
    assert len(set(bus_ids)) == len(bus_ids)
    assert len(machine.nic_paths) == len(machine.gpus) * len(machine.nics)
    for link in machine.links.values():
        assert link.pcie
        assert bool(link.nvlink_gb_s) == bool(link.nvlinks)
    for gpu in machine.gpus:
        assert all(set(core) <= set(gpu.cpus) or set(core).isdisjoint(gpu.cpus) for core in machine.cores)


def test_no_two_preset_gpus_share_a_uuid():
    every = [uuid for name in PRESET_NAMES for uuid in uuids(load_topology(name))]
    assert len(set(every)) == len(every)


def test_dgx_1v_has_no_p2p_across_sockets_without_nvlink():
    machine = load_topology("dgx-1v")
    assert [machine.link(0, peer).p2p for peer in (1, 4, 5)] == [True, True, False]


def test_dgx_1v_equals_a_capture():
    preset, capture = load_topology("dgx-1v"), load_topology(need_shared("topologies/smi/dgx1-v100.txt"))
    assert (labels(preset), preset.nic_paths) == (labels(capture), capture.nic_paths)
    assert [gpu.cpus for gpu in preset.gpus] == [gpu.cpus for gpu in capture.gpus]


def test_dgx_2_equals_a_capture():
    preset, capture = load_topology("dgx-2"), load_topology(need_shared("topologies/hwloc/dgx2-v3.xml"))
    assert [(gpu.bus_id, gpu.bridges) for gpu in preset.gpus] == [(g.bus_id, g.bridges) for g in capture.gpus]
    for pair, link in preset.links.items():
        assert (link.nvlinks, link.pcie) == (capture.links[pair].nvlinks, capture.links[pair].pcie)
