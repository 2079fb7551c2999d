import pytest

from provisioner import load_topology
from provisioner.topology.gres import to_gres_conf
from tests.mpi.lab import Lab
from tests.support.cluster import private_cluster


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(cluster):
    cluster.start_slurm(to_gres_conf(load_topology("dgx-1v")))


@pytest.fixture
def lab(cluster, tmp_path, nvshmem):
    lab = Lab(cluster, tmp_path, nvshmem)
    yield lab
    lab.clear_up()
