# Calls by name. A job fetches a page from a service, and an actor asks another, which the call wakes.
#
#   berth apply -f examples/names.yaml
#   berth logs -f job visitor
#   curl http://clerk.default.localhost:7401/
#   berth delete -f examples/names.yaml
apiVersion: berth/v1
kind: Service
metadata: {name: library}
spec:
  allowFrom: [school]                   # tasks there call it as library.default:8080
  task:
    image: host
    command: [python3, -m, http.server, $(PORT)]
    files: {index.html: "Open until six.\n"}
---
apiVersion: berth/v1
kind: Job
metadata: {name: visitor}
spec:
  task:
    image: host
    command: [python3, -c, "import urllib.request as web; print(web.urlopen('http://library:8080').read().decode())"]
---
apiVersion: berth/v1
kind: ActorTemplate
metadata: {name: archive}
spec:
  access: token                         # from outside; the clerk needs none
  task:
    command: [python3, -m, http.server, $(PORT)]
    files: {index.html: "Founded in 1911.\n"}
---
apiVersion: berth/v1
kind: ActorTemplate
metadata: {name: clerk}
spec:
  task:
    calls: [archive]                    # it can call nothing else, not even the library
    command: [python3, clerk.py]
    files:
      clerk.py: |
        from http.server import BaseHTTPRequestHandler, HTTPServer
        from urllib.request import urlopen

        class Clerk(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = urlopen("http://archive:8080").read()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"The archive says: " + answer)

        HTTPServer(("", 8080), Clerk).serve_forever()
---
apiVersion: berth/v1
kind: Actor
metadata: {name: archive}
spec: {template: archive}
---
apiVersion: berth/v1
kind: Actor
metadata: {name: clerk}
spec: {template: clerk}
