"""JSON messages, with file descriptors, over a Unix socket."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_MAX_FDS = 3


class Channel:
    """One end of the connection between a runtime and its supervisor."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._bytes = b""
        self._fds: list[int] = []

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        line = json.dumps(message | {"fds": len(fds)}).encode() + b"\n"
        sent = socket.send_fds(self.socket, [line], fds) if fds else 0
        if sent < len(line):
            self.socket.sendall(line[sent:])

    def receive(self) -> list[Message]:
        """The messages that one read completes, each with its `fds`. Raises EOFError at the end."""
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, _MAX_FDS)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        *lines, self._bytes = (self._bytes + data).split(b"\n")
        messages: list[Message] = [json.loads(line) for line in lines]
        for message in messages:
            count = message["fds"]
            message["fds"], self._fds = self._fds[:count], self._fds[count:]
            if len(message["fds"]) < count:
                # The kernel drops descriptors for which this process has no room.
                message["error"] = [24, "Too many open files; raise `ulimit -n` or lower the concurrency"]
        return messages
