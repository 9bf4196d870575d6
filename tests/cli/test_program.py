"""What every command shares: start-up, Ctrl-C, and the terminal's encoding."""

import json
import os
import signal
import subprocess
import sys

import click
import pytest

import rvit_deploy
from rvit_deploy.cli import run
from tests import tiny
from tests.backend_double import PATIENCE

PRESS_CTRL_C = """
import runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        signal.raise_signal(signal.SIGINT)

module = sys.argv.pop(1)
sys.addaudithook(interrupt)
runpy.run_module("rvit_deploy", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["click", "numpy", "rvit_deploy.runtime.pipeline"])
def test_ctrl_c_during_start_up_prints_no_traceback(module):
    command = [sys.executable, "-c", PRESS_CTRL_C, module, "encode", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr.strip()) in ((-signal.SIGINT, ""), (1, "Aborted!"))


def test_ctrl_c_that_a_compiled_module_turns_into_an_import_error_is_no_bug(capsys, monkeypatch):
    @click.command()
    def command():
        raise ImportError("initialization failed") from KeyboardInterrupt()

    monkeypatch.setattr(sys, "argv", ["rvit-deploy"])
    with pytest.raises(SystemExit, match="1"):
        run(command)
    assert capsys.readouterr().err.strip() == "Aborted!"


def test_every_public_name_can_be_imported():
    names = set(rvit_deploy.__all__) - {"__version__"}
    assert {getattr(rvit_deploy, name).__name__ for name in names} == names >= {"Encoder", "search", "watch"}
    assert names <= set(dir(rvit_deploy))
    assert not hasattr(rvit_deploy, "absent")


def test_text_that_the_terminal_lacks_is_escaped(residual_bundle, tmp_path):
    with rvit_deploy.Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        encoder.encode_frames(tiny.changing_frames(4)).save(tmp_path / "clip.npz")

    def search(*flags):
        command = [sys.executable, "-m", "rvit_deploy", "search", tmp_path, "--bundle", residual_bundle]
        command += ["--query", "café 猫", "--query", b"caf\xe9", *flags]
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run(command, capture_output=True, env=environment, check=True, timeout=PATIENCE)

    result = search()
    assert {r"café \u732b", r"caf\udce9"} <= set(result.stdout.decode("cp1252").splitlines())
    assert b"not UTF-8" in result.stderr
    assert {hit["query"] for hit in json.loads(search("--json").stdout)} == {"café 猫", "caf\udce9"}


def test_importing_the_package_turns_onnx_runtimes_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    probe = "import os, rvit_deploy; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "1"
