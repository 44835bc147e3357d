# Kubernetes Services, as they are usually written. nginx balances over two Deployments that listen on the same port,
# and the second replica of a StatefulSet of Redis follows the first.
#
#   berth apply -f examples/migrating/services.yaml
#   curl http://front.default.localhost:7401/           # blue and green, in turn
#   berth run --image docker.io/library/redis:7 -- redis-cli -h store-1.stores role
#   berth delete -f examples/migrating/services.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: site}
data:
  blue.conf: |
    events {}
    http { server { listen 8080; return 200 "blue\n"; } }
  green.conf: |
    events {}
    http { server { listen 8080; return 200 "green\n"; } server { listen 9090; return 200 "green's status\n"; } }
  front.conf: |
    events {}
    http {
      upstream pages { server blue; server green.default.svc.cluster.local:8000; }
      server { listen 80; location / { proxy_pass http://pages; } }
    }
---
apiVersion: v1
kind: Service
metadata: {name: blue}
spec:
  selector: {app: pages, colour: blue}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: green}
spec:
  selector: {app: pages, colour: green}
  ports:
    - {name: web, port: 8000, targetPort: http}
    - {name: status, port: 9090}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: blue-pages}
spec:
  selector: {matchLabels: {app: pages, colour: blue}}
  template:
    metadata: {labels: {app: pages, colour: blue}}
    spec:
      containers:
        - name: nginx
          image: docker.io/library/nginx:1.27
          command: [nginx, -c, /site/blue.conf, -g, daemon off;]
          ports: [{containerPort: 8080}]
          volumeMounts: [{name: site, mountPath: /site}]
      volumes: [{name: site, configMap: {name: site}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: green-pages}
spec:
  selector: {matchLabels: {app: pages, colour: green}}
  template:
    metadata: {labels: {app: pages, colour: green}}
    spec:
      containers:
        - name: nginx
          image: docker.io/library/nginx:1.27
          command: [nginx, -c, /site/green.conf, -g, daemon off;]
          ports: [{name: http, containerPort: 8080}, {name: status, containerPort: 9090}]
          volumeMounts: [{name: site, mountPath: /site}]
      volumes: [{name: site, configMap: {name: site}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      containers:
        - name: nginx
          image: docker.io/library/nginx:1.27
          command: [nginx, -c, /site/front.conf, -g, daemon off;]
          ports: [{containerPort: 80}]
          volumeMounts: [{name: site, mountPath: /site}]
      volumes: [{name: site, configMap: {name: site}}]
---
apiVersion: v1
kind: Service
metadata: {name: stores}
spec:
  clusterIP: None
  selector: {app: store}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store}
spec:
  serviceName: stores
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      containers:
        - name: redis
          image: docker.io/library/redis:7
          command:
            - sh
            - -c
            - |
              [ "$(hostname)" = store-0 ] || set -- --replicaof store-0.stores 6379
              exec redis-server --protected-mode no --repl-diskless-sync-delay 0 "$@"
          ports: [{containerPort: 6379}]
          readinessProbe: {exec: {command: [redis-cli, ping]}, timeoutSeconds: 10}
