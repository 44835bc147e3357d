# Agent Substrate's resources: a pool, and a template whose actors count their requests.
#   WORKERS=2 berth apply -f examples/migrating/substrate.yaml --image ko://example.com/tally=docker.io/library/busybox:1.37
#   berth actor create mine -n tally --template tally
#   curl -H 'Host: mine.tally.actors.resources.substrate.ate.dev' http://localhost:7401/cgi-bin/count
apiVersion: v1
kind: Namespace
metadata:
  name: tally
---
apiVersion: ate.dev/v1alpha1
kind: WorkerPool
metadata:
  name: tally
  namespace: tally
  labels:
    serves: tally
spec:
  replicas: ${WORKERS}
  ateomImage: ko://example.com/worker
---
apiVersion: ate.dev/v1alpha1
kind: ActorTemplate
metadata:
  name: tally
  namespace: tally
spec:
  workerSelector:
    matchLabels:
      serves: tally
  containers:
    - name: tally
      image: ko://example.com/tally
      command: [sh, -c]
      args:
        - |
          mkdir -p /tmp/www/cgi-bin && cd /tmp/www && echo ready >readyz && echo 0 >/data/count
          cat >cgi-bin/count <<'END'
          #!/bin/sh
          read count </data/count
          echo $((count + 1)) >/data/count
          printf 'Content-Type: text/plain\r\n\r\n%s %s\n' "$(cat /run/ate/actor-id)" $((count + 1))
          END
          chmod +x cgi-bin/count && exec httpd -f -p 80
      readyz:
        httpGet: {path: /readyz, port: 80}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      durableDir: {}
  snapshotsConfig:
    location: gs://${BUCKET_NAME}/tally/
