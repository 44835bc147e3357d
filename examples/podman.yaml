# A container, reached through the router and also at a port of its node. A task with an image runs on Podman.
# The node must be able to pull the image.
#
#   berth apply -f examples/podman.yaml --timeout 2m
#   curl http://nginx.default.localhost:7401/
#   curl http://localhost:8080/
apiVersion: berth/v1
kind: Service
metadata:
  name: nginx
spec:
  task:
    image: docker.io/library/nginx:1.27-alpine
    ports: # The router and the probe use the first.
      - {host: 8080, container: 80}
    ready: {http: /}
    resources: {cpu: 250m, memory: 128Mi}
    podmanOptions: [--security-opt=no-new-privileges]
    files:
      /usr/share/nginx/html/index.html: |
        <h1>Hello from a container</h1>
