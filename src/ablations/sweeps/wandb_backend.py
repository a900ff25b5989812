"""`--backend wandb`: W&B's server hands out the points, to one agent a slot."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import psutil
from rich.console import Console

from ablations.config.identity import variant_changes
from ablations.errors import UserError
from ablations.launch.local import STOP_SECONDS
from ablations.launch.options import Options
from ablations.launch.ranks import kill_tree
from ablations.launch.slots import SLOT_VARIABLE, choose_slots
from ablations.store.files import atomic_write, write_text
from ablations.store.records import Failure, logged_name
from ablations.store.trials import trial_result, trials_of
from ablations.sweeps import coordinator, designs
from ablations.sweeps.files import Sweep
from ablations.sweeps.parameters import Parameter
from ablations.sweeps.planning import Plan, seed_axis
from ablations.sweeps.requests import preflight
from ablations.sweeps.states import all_configs, unfinished
from ablations.sweeps.storage import Storage
from ablations.sweeps.wandb_agent import EXTENSIONS_VARIABLE, has_empty_mapping
from ablations.tracking import remote, service
from ablations.tracking.runs import was_stopped
from ablations.training.placement import Slot

_PING_EVERY_SECONDS = 5
_FALLING_BACK = "W&B does not answer, and its sweeps cannot run offline; Optuna takes over"
_BASE = {"model.d_model": "x1"}
"""This changes nothing. W&B would drop an empty mapping, and never see that its point is done."""

log = logging.getLogger(__name__)


def run_sweep(
    plan: Plan, console: Console, options: Options, after_round: Callable[[], None] = lambda: None
) -> None:
    """Run the agents, and then train what they leave, such as a base that no point lists."""
    with suppress(TimeoutError):  # Optuna will take over
        remote.require_login("--backend wandb")
    waiting = unfinished(plan, retry=options.retry)
    to_train = [job.config for job in waiting if not job.weights.exists()]
    slots = choose_slots(all_configs(plan), options, to_train)
    Storage(plan, options.storage)
    preflight(plan, retry=options.retry)
    plan.save()
    started = time.time()

    def failures() -> list[Failure]:
        return [*filter(is_fresh, plan.study.failures().values())]

    def is_fresh(failure: Failure) -> bool:
        with suppress(FileNotFoundError):  # an agent has just begun it again
            return (plan.study.results / f"failures/{failure.id}.json").stat().st_mtime >= started
        return False

    def giving_up() -> bool:
        return options.fail_fast and any(each.kind != "pruned" for each in failures())

    try:
        for sweep in plan.sweeps.values():
            if _is_over(plan, sweep):
                continue
            if not service.is_reachable():
                raise TimeoutError
            path = remote.create_sweep(for_wandb(plan, sweep, options))
            with closing(_Agents(plan, path, slots, options.extensions)) as agents:
                if not agents.wait(giving_up):
                    raise TimeoutError
            if giving_up():
                return
            try:  # agents on other machines may have joined in
                remote.pull(path.rpartition("/")[0], plan.study.name)
            except UserError as error:
                log.warning("%s", error)
    except TimeoutError:
        log.warning(_FALLING_BACK)
    tried = {each.id for each in failures() if each.kind != "pruned" or was_stopped(each)}
    coordinator.run_sweep(plan, console, options, after_round, tried=tried)


def _is_over(plan: Plan, sweep: Sweep) -> bool:
    """Return whether it is a search that has no more to draw."""
    for search in (search for search in plan.searches if search.name == sweep.name):
        trials = trials_of(plan.study, search)
        scores = (trial_result(search, trial, plan.study.record).score for trial in trials)
        most = len(sweep.draws) if sweep.method == "grid" else sweep.run_cap or math.inf
        return len(trials) >= most or any(
            s is not None and sweep.goal.is_reached(s) for s in scores
        )
    return False


def for_wandb(plan: Plan, sweep: Sweep, options: Options) -> dict[str, Any]:
    """Return the sweep's file, with our command, and with seeds for a grid."""
    content = json.loads(json.dumps(sweep.content, default=str))
    command = ["ablations", "trial", *["--retry"] * options.retry, "${args_json}"]
    content |= {"name": sweep.name, "command": command}
    for search in (search for search in plan.searches if search.name == sweep.name):
        # As an axis, the seed would be tuned too. So agents train the first, and we the others.
        goal = {
            "name": logged_name(search.metric),
            "goal": "maximize" if search.maximize else "minimize",
        }
        content["metric"] = (content.get("metric") or {}) | goal
        if search.run_cap and search.method != "grid":
            content["run_cap"] = search.run_cap - len(trials_of(plan.study, search))
    for grid in (grid for grid in plan.grids if grid.name == sweep.name):
        has_cap = content.pop("run_cap", None)  # it counts points, where W&B would count runs
        if not sweep.design.is_plain:
            content = {key: value for key, value in content.items() if key not in designs.KEYS}
            configs = (job.config for job in plan.jobs if sweep.name in job.sweeps)
            rows = dict.fromkeys(json.dumps(variant_changes(plan.base.written, c)) for c in configs)
            content |= {"method": "grid", "parameters": _listed(map(json.loads, rows))}
        elif has_cap or not all(map(_is_listed_alike, sweep.parameters)):
            points = [{change.key: change.value for change in point} for point in sweep.points]
            content["parameters"] = _listed(json.loads(json.dumps(points, default=str)))
        if not (seed_axis(sweep) and sweep.design.is_plain):
            content["parameters"]["seed"] = {"values": grid.seeds}
    return content


def _listed(points: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {"point": {"values": [point or _BASE for point in points]}}


def _is_listed_alike(parameter: Parameter) -> bool:
    """Return whether W&B's grid has just our values. Rounding can give its steps one more."""
    values = map(parameter.value, parameter.draws)
    return "q" not in parameter.spec and not any(map(has_empty_mapping, values))


class _Agents:
    def __init__(self, plan: Plan, path: str, slots: list[Slot], extensions: bytes) -> None:
        base = plan.study.runs / "base.yaml"
        write_text(base, plan.base.written.model_dump_json(indent=1))
        with atomic_write(extensions_path := plan.study.runs / "extensions.pickle") as file:
            file.write(extensions)
        environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | {
            "ABLATIONS_CONFIG": str(base),
            "ABLATIONS_STUDY": plan.study.name,
            EXTENSIONS_VARIABLE: str(extensions_path),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
            "WANDB_DIR": str(plan.study.runs.resolve()),
            # A few runs that diverge would otherwise make an agent give up on the rest.
            "WANDB_AGENT_DISABLE_FLAPPING": "true",
            "WANDB_AGENT_MAX_INITIAL_FAILURES": "1000",
        }
        self._trials: set[psutil.Process] = set()
        self._agents = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, path],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=environment | {SLOT_VARIABLE: slot.model_dump_json()},
                start_new_session=True,  # Ctrl-C goes to the coordinator alone
            )
            for slot in slots
        ]

    def wait(self, giving_up: Callable[[], bool]) -> bool:
        """Return False if W&B went away. The runs in progress then finish, and no others begin."""
        next_ping, answers = time.monotonic() + _PING_EVERY_SECONDS, True
        while self._is_busy() and not giving_up():
            time.sleep(0.5)
            if answers and time.monotonic() > next_ping:
                answers = service.is_reachable() or service.is_reachable()
                next_ping = time.monotonic() + _PING_EVERY_SECONDS
                if not answers:
                    self._dismiss()
        return answers

    def close(self) -> None:
        self._dismiss()
        try:
            for trial in self._trials:
                with suppress(psutil.Error):
                    trial.send_signal(signal.SIGINT)
            deadline = time.monotonic() + STOP_SECONDS + 1
            while self._is_busy() and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            for trial in self._trials:
                kill_tree(trial.pid)

    def _dismiss(self) -> None:
        """End the agents and their helpers, but not their runs."""
        for process in self._agents:
            if process.poll() is None:
                process.send_signal(signal.SIGSTOP)  # so that it starts nothing more
                self._trials.update(_trial_processes(process.pid))
                for helper in set(psutil.Process(process.pid).children()) - self._trials:
                    kill_tree(helper.pid)
                process.kill()
            process.wait()
            if process.stdin:
                process.stdin.close()

    def _is_busy(self) -> bool:
        agents = [process for process in self._agents if process.poll() is None]
        self._trials.update(trial for process in agents for trial in _trial_processes(process.pid))
        self._trials = set(filter(_is_alive, self._trials))
        return bool(agents or self._trials)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _trial_processes(pid: int) -> list[psutil.Process]:
    """Return an agent's `ablations trial` processes. Its other children are W&B's helpers."""
    found = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with suppress(psutil.Error):
                found += [child] * ("trial" in child.cmdline())
    return found


def _end_with_the_coordinator() -> None:
    """When stdin closes, as it does however the coordinator ends, have the run save itself."""
    os.read(sys.stdin.fileno(), 1)
    for trial in _trial_processes(os.getpid()):
        with suppress(psutil.Error):
            trial.send_signal(signal.SIGINT)
    os._exit(1)


if __name__ == "__main__":  # one agent, of the sweep ENTITY/PROJECT/ID
    threading.Thread(target=_end_with_the_coordinator, daemon=True).start()
    remote.run_agent(sys.argv[1])
