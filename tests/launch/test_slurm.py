import pytest

from ablations import UserError
from ablations.launch.options import Options
from ablations.launch.slurm import _resources


def sbatch_options(**options):
    return _resources(Options(executor="slurm", accelerator="cpu", **options))[1]


def test_a_job_asks_for_the_threads_of_each_device_on_its_node():
    assert sbatch_options(threads=3, devices=4, slurm={"nodes": 2})["cpus-per-task"] == 6
    with pytest.raises(UserError, match="--threads and --slurm cpus-per-task"):
        sbatch_options(threads=3, slurm={"cpus_per_task": 2})
