# SPDX-License-Identifier: BSD-2-Clause
"""A mock of ibacm that knows no route. It prints a line for each client.

As the real one does, it takes each read to be one request, and drops a client for anything else.
"""

import socketserver
import struct
import sys
import time

HEADER = struct.Struct("=BBB3sH8s")
ACKNOWLEDGED = 0x80
NO_DATA = 3


class Client(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        print("client", flush=True)
        while True:
            # Requests of several processes run together meanwhile.
            time.sleep(0.2)
            request = self.request.recv(4096)
            if len(request) < HEADER.size:
                return
            version, opcode, _, _, length, transaction = HEADER.unpack_from(request)
            if length != len(request):
                return
            self.request.send(
                HEADER.pack(version, opcode | ACKNOWLEDGED, NO_DATA, b"", HEADER.size, transaction)
            )


socketserver.ThreadingUnixStreamServer(sys.argv[1], Client).serve_forever()
