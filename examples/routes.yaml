# A service at a host name of your own, with a certificate from the cluster's CA.
#
#   berth apply -f examples/routes.yaml
#   curl --cacert "$BERTH_DATA_DIR/ca.crt" --resolve shop.example.com:7401:127.0.0.1 https://shop.example.com:7401/hats
#   berth get routes
apiVersion: berth/v1
kind: Service
metadata:
  name: shop
spec:
  task:
    command: [python3, shop.py]
    ready: {http: /}
    files:
      shop.py: |
        import os
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(f"The shop has {self.path}\n".encode())


        ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
---
apiVersion: berth/v1
kind: Route
metadata:
  name: shop
spec:
  host: shop.example.com
  paths:
    - {prefix: /, to: shop}
