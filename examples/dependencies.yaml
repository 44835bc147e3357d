# A store that speaks plain TCP, a job that fills it, and a service that needs both. They start in that order.
#
#   berth apply -f examples/dependencies.yaml
#   curl http://shop.default.localhost:7401/
#   berth delete -f examples/dependencies.yaml
apiVersion: berth/v1
kind: Service
metadata:
  name: store
spec:
  tcpPort: 7450
  task:
    command: [python3, store.py]
    ready: {tcp: true}
    files:
      store.py: |
        """Keeps the line that it is sent, unless that is empty, and answers with the one that it keeps."""

        import os
        from pathlib import Path
        from socketserver import StreamRequestHandler, TCPServer

        KEPT = Path("kept")


        class Handler(StreamRequestHandler):
            def handle(self):
                if (line := self.rfile.readline()).strip():
                    KEPT.write_bytes(line)
                if line:
                    self.wfile.write(KEPT.read_bytes() if KEPT.exists() else b"nothing\n")


        TCPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
---
apiVersion: berth/v1
kind: Job
metadata:
  name: stock
spec:
  dependsOn: {store: running}
  task:
    command: [python3, stock.py]
    files:
      stock.py: |
        import os
        import socket

        with socket.create_connection((os.environ["STORE_HOST"], int(os.environ["STORE_PORT"]))) as store:
            store.sendall(b"12 anchors\n")
            print("Stocked", store.makefile().readline(), end="")
---
apiVersion: berth/v1
kind: Service
metadata:
  name: shop
spec:
  dependsOn: {store: running, stock: succeeded}
  task:
    command: [python3, shop.py]
    ready: {http: /}
    files:
      shop.py: |
        import os
        import socket
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with socket.create_connection((os.environ["STORE_HOST"], int(os.environ["STORE_PORT"]))) as store:
                    store.sendall(b"\n")
                    body = b"For sale: " + store.makefile("rb").readline()
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)


        ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
