"""Checks each package in a fork of one process that has imported only libraries, to pay for their start-up once."""

import json
import os
import subprocess
import sys
from pathlib import Path


class Forks:
    """`ask` stands in for `ask_fresh_process`. Exports from a kernel or a script start a real process each."""

    def __init__(self):
        self.process = subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, folder, request, variables):
        (folder / "empty").mkdir()
        print_to(self.process.stdin, [str(folder), request, {**os.environ, **variables}])
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def print_to(stream, value):
    stream.write(json.dumps(value).encode() + b"\n")
    stream.flush()


def serve():
    import gc

    import pandas  # noqa: F401

    import vfnb.env  # noqa: F401
    from vfnb.export.check import digest_package

    gc.freeze()
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    for line in sys.stdin:
        folder, request, variables = json.loads(line)
        if os.fork() == 0:
            os.chdir(Path(folder, "empty"))
            os.environ.clear()
            os.environ.update(variables)
            sys.path.insert(0, folder)
            print_to(answers, digest_package(**request))
            os._exit(0)
        if status := os.wait()[1]:
            print_to(answers, {"error": f"it ended with status {status}."})


if __name__ == "__main__":
    serve()
