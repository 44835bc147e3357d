# Three actors that share two workers. Each keeps its count in memory, asleep or awake. Needs gVisor.
#
#   berth apply -f examples/counter.yaml
#   curl -H 'Host: c1.default.localhost' http://127.0.0.1:7401/
apiVersion: berth/v1
kind: WorkerPool
metadata:
  name: counters
spec:
  workers: 2
---
apiVersion: berth/v1
kind: ActorTemplate
metadata:
  name: counter
spec:
  pool: counters
  task:
    runtime: gvisor
    image: host
    command: [python3, /app/counter.py]
    env:
      BIND: 0.0.0.0  # The sandbox's own network, which only the router reaches.
    ready: {http: /healthz}
    files:
      /app/counter.py: |
        """An ordinary HTTP program that counts its requests. It knows nothing of sleeping and waking."""

        import json
        import os
        import threading
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
        from pathlib import Path

        # Only needed where memory does not outlast a suspend.
        COUNT_FILE = Path(os.environ["COUNT_FILE"]) if "COUNT_FILE" in os.environ else None

        count = int(COUNT_FILE.read_text()) if COUNT_FILE and COUNT_FILE.exists() else 0
        lock = threading.Lock()


        def count_one() -> dict[str, object]:
            global count
            # Read each time: the program may be started before its actor has a name, and a fork has another.
            name = Path(os.environ.get("BERTH_ACTOR_FILE", "/run/berth/actor")).read_text().strip()
            with lock:
                count += 1
                if COUNT_FILE:
                    draft = COUNT_FILE.with_suffix(".new")
                    draft.write_text(str(count))
                    draft.replace(COUNT_FILE)
                return {"actor": name, "count": count}


        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1  # One write for each response, so that Nagle's algorithm never holds back the body.

            def do_GET(self) -> None:
                body = json.dumps({"ok": True} if self.path == "/healthz" else count_one()).encode() + b"\n"
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)


        if __name__ == "__main__":
            address = (os.environ.get("BIND", "127.0.0.1"), int(os.environ["PORT"]))
            ThreadingHTTPServer(address, Handler).serve_forever()
---
apiVersion: berth/v1
kind: Actor
metadata: {name: c1}
spec: {template: counter}
---
apiVersion: berth/v1
kind: Actor
metadata: {name: c2}
spec: {template: counter}
---
apiVersion: berth/v1
kind: Actor
metadata: {name: c3}
spec: {template: counter}
