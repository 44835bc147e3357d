# A stream of two stages, each a plain program. For pipelines written in Python, see docs/guides/pipelines.md.
#
#   berth apply -f examples/stream.yaml
#   berth tail clock --count 3
#   berth scale stream clock --stage serve --workers 3
apiVersion: berth/v1
kind: Stream
metadata:
  name: clock
spec:
  parameters:
    greeting: hello
  stages:
    - name: log
      task:
        command: [sh, -c, 'while echo "$BERTH_PARAM_GREETING from worker $BERTH_INDEX"; do sleep 5; done']
    - name: serve
      workers: 2
      heartbeat: {}
      autoscale:
        min: 2
        max: 4
        rules:
          - {metric: cpu, above: 80, below: 20}
      task:
        resources: {cpu: 100m}
        command:
          - python3
          - -c
          - |
            import json, os, time
            from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

            class Clock(BaseHTTPRequestHandler):
                def do_GET(self):
                    self.send_response(200)
                    if self.path == "/berth/heartbeat":
                        return self.end_headers()
                    self.send_header("Content-Type", "text/event-stream")
                    self.end_headers()
                    while True:
                        event = {"time": round(time.time()), "greeting": os.environ["BERTH_PARAM_GREETING"]}
                        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                        time.sleep(1)

                def log_message(self, *_):
                    pass

            ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Clock).serve_forever()
