"""What a release does, as seen through its public interface alone.

`python tests/pins.py FOLDER` writes `interface.json` and `losses.json` for the installed release.
`test_promises.py` holds every later release to the files in `released/pins-*`.
"""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib.metadata import entry_points
from pathlib import Path

import typer

import ablations

ROOT = Path(__file__).parents[1]
SHORT_RUN = {"model.layers": 2, "model.d_model": 16, "model.d_ff": 24, "model.heads": 2}
SHORT_RUN |= {"model.norm": "post", "train.precision": "fp32", "train.batch_tokens": 120}
SHORT_RUN |= {"train.steps": 4, "train.warmup": 2, "train.lr_scale": 0.1, "train.eval_every": 2}
SHORT_RUN |= {"decode.beam": 1, "decode.max_extra": 0}
LAYER_TYPES = "lstm", "gru", "conv", "conv_dilated", "linformer", "reformer", "longformer", "sparse"
LONG = {"data.concat": 16, "data.max_length": 400, "train.batch_tokens": 400}
CHANGES = [
    {},
    *({"model.encoder_layer": name} for name in LAYER_TYPES),
    {"model.norm": "pre", "model.positions": "rotary", "model.window": 3},
    {"model.positions": "learned", "model.attention_dropout": 0.2, "model.d_k": 3},
    {"train.clip_norm": 0.1, "train.weight_decay": 0.5, "train.average_last": 2},
    {"train.precision": "bf16"},
    LONG,
    LONG | {"model.window": 5},
]
RUNS = [
    *({"changes": each, "kernels": kernels} for kernels in "10" for each in CHANGES),
    {"changes": {"model.dropout": 0}, "kernels": "1", "micro_tokens": 40},
    {"changes": {}, "kernels": "1", "devices": 2},
]


def short_config(changes):
    return ablations.load_config("toy", SHORT_RUN | changes)


def signatures():
    """Return the parameters of each exported function, in order."""
    functions = (getattr(ablations, name) for name in ablations.__all__)
    return {
        function.__name__: [
            [parameter.name, parameter.kind.name, repr(parameter.default)]
            for parameter in inspect.signature(function).parameters.values()
        ]
        for function in functions
        if inspect.isfunction(function)
    }


def options():
    """Return each command's parameters, with their defaults and environment variables."""
    (script,) = entry_points(group="console_scripts", name="ablations")
    app = sys.modules[script.load().__module__].app
    return {
        name: {
            parameter.opts[0]: [str(parameter.default), parameter.envvar, parameter.multiple]
            for parameter in command.params
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def columns():
    """Return the header of each published CSV."""
    paths = sorted(ROOT.glob("results/reference*/**/*.csv"))
    return {str(path.relative_to(ROOT)): path.read_text().partition("\n")[0] for path in paths}


def _run_ids():
    """Return the ids of every shipped grid's first seed, on every shipped config."""
    ids = {}
    for config in ("paper", "multi30k", "quick", "toy"):
        command = [sys.executable, "-m", "ablations", "sweep", "all", "lr", f"--config={config}"]
        listed = subprocess.check_output([*command, "--seeds=1", "--dry-run", "--json"])
        ids[config] = {run["variant"]: run["id"] for run in json.loads(listed)["runs"]}
    return ids


def _losses():
    for number, run in enumerate(RUNS):
        os.environ["ABLATIONS_KERNELS"] = run["kernels"]
        placement = {key: run[key] for key in ("micro_tokens", "devices") if key in run}
        record = ablations.train(short_config(run["changes"]), study=f"s{number}", **placement)
        curve = [[point["train_loss"], point["dev_ppl"]] for point in record["curve"]]
        yield run | {"curve": curve, "final_ppl": record["metrics"]["dev_ppl"]}


def main(folder):
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        interface = {
            "exports": ablations.__all__,
            "signatures": signatures(),
            "options": options(),
            "defaults": ablations.load_config("paper").flat(),
            "columns": columns(),
            "ids": _run_ids(),
        }
        losses = ",\n".join(map(json.dumps, _losses()))
    folder.mkdir(parents=True)
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    (folder / "losses.json").write_text(f"[\n{losses}\n]\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
