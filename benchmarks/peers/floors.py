"""What no server can beat: an ASGI app that drops the body, and (run as a program) raw TCP into a warm buffer."""

import os
import socket

from starlette.types import Receive, Scope, Send


async def bare_asgi(scope: Scope, receive: Receive, send: Send) -> None:
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"{}"})


def raw_tcp() -> None:
    """Each exchange starts with two 8-byte sizes: what to receive, and what to send back."""
    buffer = memoryview(bytearray(80 << 20))
    with socket.create_server(("127.0.0.1", int(os.environ["PORT"]))) as server:
        while True:
            with server.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while sizes := connection.recv(16, socket.MSG_WAITALL):
                    up, down = (int.from_bytes(size, "little") for size in (sizes[:8], sizes[8:]))
                    connection.recv_into(buffer[:up], up, socket.MSG_WAITALL)
                    connection.sendall(buffer[:down])


if __name__ == "__main__":
    raw_tcp()
