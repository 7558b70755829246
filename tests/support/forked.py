"""The `dispatch` command, forked from a process that has already imported it.

Its imports take longer than most of its commands, and the tests run it over a thousand times.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from dispatch.cli.main import COMMANDS, main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["dispatch.service.serve", *(f"dispatch.cli.{module}" for module in COMMANDS.values())]
)


class Forked:
    """As much of subprocess.Popen as the tests use. Its streams are files, given by their paths."""

    def __init__(self, words, stdin=os.devnull, stdout=os.devnull, stderr=os.devnull):
        self.args = ["dispatch", *map(str, words)]
        arguments = self.args, dict(os.environ), (stdin, stdout, stderr)
        self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run_forked(words, timeout, input=""):
    """As subprocess.run, with its output captured as text."""
    with TemporaryDirectory() as directory:
        streams = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(input)
        process = Forked(words, *streams)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        printed = [path.read_text() for path in streams[1:]]
        return subprocess.CompletedProcess(process.args, code, *printed)


def _run(argv, environment, streams):
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(streams):
        with Path(path).open("ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    sys.argv, sys.stdin = argv, os.fdopen(0, closefd=False)
    sys.stdin.buffer.raw.name = "<stdin>"
    main(prog_name=argv[0])
