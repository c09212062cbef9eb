"""A real IPython kernel to run cells in."""

import gzip
import json
import queue
import textwrap
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from tests.support import ROOT
from vfnb.records.trace import new_id


@dataclass
class Output:
    status: str = ""
    stdout: str = ""
    stderr: str = ""
    error: str = ""
    messages: list = field(default_factory=list)

    def of_type(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=str(folder))
        self.outputs = {}
        # IPython 7 puts its extensions on the path, and has a `tests` package among them.
        self.run("import sys; sys.path[:] = [path for path in sys.path if not path.endswith('extensions')]")
        self.run(f"sys.path.append({str(ROOT)!r})")

    def send(self, code):
        cell = self.client.execute(textwrap.dedent(code), stop_on_error=False)
        self.outputs[cell] = Output()
        return cell

    def collect(self, cell, seconds=60):
        while not self.outputs[cell].status:
            self._take(self.client.get_iopub_msg(timeout=seconds))
        return self.outputs[cell]

    def run(self, code):
        output = self.collect(self.send(code))
        assert not output.error, output.error
        return output

    def value(self, expression):
        return self.run(f"print({expression})").stdout.strip()

    def listen(self, seconds=0.1):
        """Take in what has arrived, and return every message so far."""
        try:
            while True:
                self._take(self.client.get_iopub_msg(timeout=seconds))
        except queue.Empty:
            return [message for output in self.outputs.values() for message in output.messages]

    def panels(self, action):
        """Those that offer this action."""
        opened = [message["content"] for message in self.listen() if message["msg_type"] == "comm_open"]
        states = {item["comm_id"]: item["data"]["state"].get("state", {}) for item in opened}
        return [panel for panel, state in states.items() if action in state.get("actions", ())]

    def tell(self, panel, action, **arguments):
        """Send what a panel's script would, and give the message's id."""
        request = {"action": action, "arguments": arguments} | (
            {} if action in ("stop", "choose") else {"id": new_id()}
        )
        content = {"comm_id": panel, "data": {"method": "custom", "content": request}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))
        return request.get("id")

    def ask(self, panel, action, **arguments):
        request = self.tell(panel, action, **arguments)
        while True:
            self._take(message := self.client.get_iopub_msg(timeout=60))
            answer = message["content"].get("data", {}).get("content", {})
            if message["msg_type"] == "comm_msg" and answer.get("id") == request:
                return answer.get("error") or json.loads(gzip.decompress(message["buffers"][0]))

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def _take(self, message):
        output = self.outputs.setdefault(message["parent_header"].get("msg_id"), Output())
        output.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
        elif kind == "error":
            output.error = f"{content['ename']}: {content['evalue']}\n" + "\n".join(content["traceback"])
        elif kind == "status" and content["execution_state"] == "idle":
            output.status = "done"
