"""Carrying out a plan with the backend that was asked for."""

from collections.abc import Callable

from rich.console import Console

from ablations.sweeps import coordinator
from ablations.sweeps.options import Options
from ablations.sweeps.planning import Plan


def carry_out(
    plan: Plan, console: Console, options: Options, after_round: Callable[[], None] = lambda: None
) -> None:
    if options.backend == "wandb":
        from ablations.sweeps import wandb_driver  # a second of imports

        wandb_driver.carry_out(plan, console, options, after_round)
    else:
        coordinator.carry_out(plan, console, options, after_round)
