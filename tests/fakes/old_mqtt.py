"""Makes Mosquitto look like a broker that knows only MQTT 3.1.1."""

import contextlib
import select
import socket
import socketserver
import threading

_CONNECT_5 = b"\x00\x04MQTT\x05"
_UNACCEPTABLE_VERSION = b"\x20\x02\x00\x01"


@contextlib.contextmanager
def old_mqtt_before(port):
    """Gives the port of a proxy to Mosquitto's."""

    class Proxy(socketserver.BaseRequestHandler):
        """Refuses MQTT 5, and forwards any other connection."""

        def handle(self):
            client = self.request
            if _CONNECT_5 in (data := client.recv(65536)):
                client.sendall(_UNACCEPTABLE_VERSION)
                return
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", port)) as real,
            ):
                target = real
                while data:
                    target.sendall(data)
                    origin = select.select([real, client], [], [])[0][0]
                    data, target = origin.recv(65536), client if origin is real else real

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
