import io

import pytest
from rich.console import Console
from studies import add_record, planned

from ablations.launch.options import Options
from ablations.launch.ranks import STOPPED
from ablations.sweeps import coordinator
from ablations.sweeps.scheduling import longest_first

pytestmark = pytest.mark.usefixtures("workdir")


def test_the_last_seeds_longest_runs_go_first():
    jobs = longest_first(planned("d_model", seeds=2).jobs)
    order = [(job.config.seed, job.config.model.d_model) for job in jobs]
    assert order == [(1, 64), (1, 32), (1, 128), (2, 128), (2, 64), (2, 32)]


class Simulation:
    """An executor whose runs each take ten rounds of waiting."""

    place = "a simulation"

    def __init__(self, plan, width, seconds_a_run):
        self.plan, self.width, self.seconds_a_run = plan, width, seconds_a_run
        self.running, self.stopped, self.rounds = [], [], 0
        self.tenths = dict.fromkeys(plan.jobs, 0)

    def can_start(self, job):
        return True

    def start(self, job):
        job.begin()
        self.running.append(job)

    def stop(self, job):
        self.stopped.append(job)

    def wait(self, _):
        ended, self.stopped = self.stopped, []
        self.rounds += not ended
        for job in [] if ended else self.running:
            self.tenths[job] += 1
            done = self.tenths[job] / 10
            step, seconds = round(done * job.config.train.steps), done * self.seconds_a_run
            job.save_progress({"step": step, "seconds": seconds, "train_loss": 1})
            if done == 1:
                add_record(self.plan, job)
                ended.append(job)
        self.running = [job for job in self.running if job not in ended]
        return [(job, STOPPED) for job in ended]

    def close(self):
        pass


@pytest.mark.parametrize(
    ("width", "seconds_a_run", "extensions", "rounds"),
    [
        (2, 100, b"", 25),
        (4, 200, b"", 13),
        (2, 10, b"", 30),
        (2, 1000, b"", 30),
        (2, 100, b"callbacks", 30),
    ],
)
def test_five_equal_runs_leave_no_slot_idle_if_a_pause_is_safe_and_pays(
    monkeypatch, width, seconds_a_run, extensions, rounds
):
    plan = planned("heads", seeds=1)
    machine = Simulation(plan, width, seconds_a_run)
    monkeypatch.setattr(coordinator, "LocalExecutor", lambda *_: machine)
    monkeypatch.setattr(coordinator, "preflight", lambda *_, **__: None)
    options = Options(jobs=width, accelerator="cpu", extensions=extensions)
    coordinator.run_sweep(plan, Console(file=io.StringIO()), options)
    assert (machine.rounds, len(plan.study.records())) == (rounds, 5)
