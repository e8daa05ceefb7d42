import os
import signal
import subprocess
import sys

import pytest

from sdcli.errors import FileError
from sdcli.files import check_writable
from tests.sdcli.support import files

# Sends itself the signal twice, as `timeout` does: at the given audit event, and again while cleaning up.
PROGRAM = """
import signal, sys
from sdcli.__main__ import main
def stop(event, arguments):
    if (event == {event!r} and {subject!r} in str(arguments[0])) or event == "os.remove" and sent:
        sent.append(event)
        signal.raise_signal(signal.{name})
sent = []
sys.addaudithook(stop)
{setup}
main()
"""


def convert(name, event, subject, setup=""):
    program = PROGRAM.format(name=name, event=event, subject=subject, setup=setup)
    command = [sys.executable, "-c", program, "convert", "demo", "-o", "demo.gguf"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("name", "event", "subject"),
    [("SIGINT", "import", "typer"), ("SIGTERM", "import", "typer"), ("SIGTERM", "os.link", ".part")],
)
def test_stopping_leaves_no_file_and_no_traceback(name, event, subject):
    run = convert(name, event, subject)
    assert (run.returncode, files()) == (130, []) and "Traceback" not in run.stderr


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX")
def test_nohup_is_respected():
    run = convert("SIGHUP", "os.link", ".part", setup="signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    assert (run.returncode, files()) == (0, ["demo.gguf"])


def test_output_on_a_missing_drive(monkeypatch, tmp_path):
    monkeypatch.setattr(os.path, "lexists", lambda path: False)
    with pytest.raises(FileError, match="no drive"):
        check_writable(tmp_path / "a.png")
