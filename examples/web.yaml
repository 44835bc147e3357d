# Three replicas that are updated one after another, with a Config and a Secret.
#
#   berth apply -f examples/web.yaml
#   curl http://web.default.localhost:7401/
#
# Change the greeting, and the service restarts without dropping a request:
#
#   berth apply -f examples/web.yaml --dry-run
#   berth apply -f examples/web.yaml
#   berth scale service web --replicas 5
apiVersion: berth/v1
kind: Config
metadata:
  name: web-settings
spec:
  data:
    greeting: Hello
---
apiVersion: berth/v1
kind: Secret
metadata:
  name: web-keys
spec:
  data:
    signing-key: "only an example"
---
apiVersion: berth/v1
kind: Service
metadata:
  name: web
spec:
  replicas: 3
  update: rolling
  task:
    command: [python3, web.py]
    env:
      GREETING: {config: web-settings, key: greeting}
    ready: {http: /healthz}
    live: {http: /healthz, every: 10s}
    resources: {cpu: 100m, memory: 64Mi}
    files:
      signing.key: {secret: web-keys, key: signing-key}
      web.py: |
        import hmac
        import os
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
        from pathlib import Path

        BODY = f"{os.environ['GREETING']} from replica {os.environ['BERTH_INDEX']}\n".encode()
        SIGNATURE = hmac.new(Path("signing.key").read_bytes(), BODY, "sha256").hexdigest()


        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Length", str(len(BODY)))
                self.send_header("X-Signature", SIGNATURE)
                self.end_headers()
                self.wfile.write(BODY)


        ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
