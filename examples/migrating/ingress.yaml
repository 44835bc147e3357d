# An Ingress for the Services of services.yaml, with their ports by number and by name.
#
#   berth apply -f examples/migrating/services.yaml
#   berth apply -f examples/migrating/ingress.yaml
#   curl -H 'Host: pages.example.com' http://localhost:7401/status
#   berth delete -f examples/migrating/ingress.yaml
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: pages}
spec:
  rules:
    - host: pages.example.com
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: blue, port: {number: 80}}}}
          - {path: /green, pathType: Prefix, backend: {service: {name: green, port: {name: web}}}}
          - {path: /status, pathType: Prefix, backend: {service: {name: green, port: {number: 9090}}}}
