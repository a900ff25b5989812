import os
import subprocess
import sys

import pytest

VARIABLES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"
REPORT_AT_TORCHS_IMPORT = """
import os, sys

def report(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
        os._exit(0)

sys.addaudithook(report)
"""
LIGHTNING = "from ablations import TranslationModule"


def spins_when_torch_is_imported(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-c", REPORT_AT_TORCHS_IMPORT + code]
    return subprocess.check_output(command, env=environment | variables, text=True).strip()


@pytest.mark.parametrize(
    "code",
    [
        "import ablations.launch.local as worker; worker.ranks.import_libraries()",
        "sys.argv[1:] = ['complexity']; import ablations.__main__",
        LIGHTNING,
    ],
)
def test_threads_spin_briefly_however_torch_is_reached(workdir, code):
    assert spins_when_torch_is_imported(code) == "1000"


def test_the_users_own_setting_stands():
    assert spins_when_torch_is_imported(LIGHTNING, OMP_WAIT_POLICY="ACTIVE") == "None"
    assert spins_when_torch_is_imported(LIGHTNING, GOMP_SPINCOUNT="5") == "5"
