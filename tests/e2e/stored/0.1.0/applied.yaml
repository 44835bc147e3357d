# counter.yaml for a host without root or gVisor. A sleeping process keeps its working folder but not
# its memory, so the count is in a file.
#
#   berth apply -f examples/counter-process.yaml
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
    runtime: process
    command: [python3, counter.py]
    env:
      COUNT_FILE: count
    ready: {http: /healthz}
    files:
      counter.py: |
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
            # Read each time: all actors of a template start from one snapshot, taken before they had names.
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
---
# Two tasks that start together or not at all. The job fails at its third failure in a row.
#
#   berth apply -f examples/job.yaml
#   berth wait job hello --for Succeeded
#   berth logs job hello --index 1
apiVersion: berth/v1
kind: Job
metadata:
  name: hello
  labels: {team: docs}
spec:
  count: 2
  recovery:
    maxFailures: 3
  task:
    command: [sh, hello.sh]
    env:
      GREETING: Hello
    resources: {cpu: 100m, memory: 32Mi}
    files:
      hello.sh: |
        echo "$GREETING from process $$"
---
# What `python -m tests.e2e.stored.record` applies, besides examples/counter-process.yaml and examples/job.yaml:
# an object of every kind, with fields away from their defaults, so that one that is no longer read shows.
apiVersion: berth/v1
kind: Config
metadata: {name: settings, labels: {team: docs}}
spec: {data: {greeting: Hello}}
---
apiVersion: berth/v1
kind: Secret
metadata: {name: keys}
spec: {data: {word: only-for-tests}}
---
apiVersion: berth/v1
kind: Service
metadata: {name: idler}
spec:
  node: n1
  update: rolling
  task:
    command: [sh, -c, 'echo "$GREETING, $WORD"; exec sleep 600']
    env: {GREETING: {config: settings, key: greeting}, WORD: {secret: keys, key: word}}
    stopGrace: 1s
---
apiVersion: berth/v1
kind: Service
metadata: {name: container, namespace: shop}
spec:
  replicas: 0
  restart: onFailure
  spreadBy: zone
  tolerations: [spot]
  dependsOn: {store: running}
  task:
    image: registry.example/web:1
    args: [--root, /site]
    user: www-data
    scratch: {site: /site}
    ports: [{host: 8080, container: 80}]
    mounts: [{host: /srv/data, path: /data, readOnly: true}]
    podmanOptions: [--cap-add=NET_RAW]
    cpuPools: {fast: 2}
    numa: strict
    live: {http: /healthz, every: 10s, failures: 2}
    api: {role: editor}
    init: [{name: fetch, command: [fetch]}]
    companions: [{name: metrics, command: [export], sidecar: true}]
---
apiVersion: berth/v1
kind: ActorTemplate
metadata: {name: sandbox}
spec:
  pool: elsewhere
  idle: {freezeAfter: never, suspendAfter: 1h}
  access: token
  deleteAfterIdle: 30d
  task:
    passive: true
    durable: /workspace
    outbound: {allow: [203.0.113.0/24], dns: false}
    limits: {memory: 1Gi, processes: 64, disk: 100Mi}
---
apiVersion: berth/v1
kind: WorkerPool
metadata: {name: elsewhere}
spec: {workers: 1, nodeSelector: {role: edge}}
---
apiVersion: berth/v1
kind: Stream
metadata: {name: ticks}
spec:
  parameters: {word: tick}
  drain: {workers: 1, every: 5s}
  stages:
    - name: say
      autoscale: {max: 2, coolDown: 1h, rules: [{metric: cpu, above: 95}]}
      task:
        command: [sh, -c, 'echo "$BERTH_PARAM_WORD from $BERTH_STAGE"; exec sleep 600']
        stopGrace: 1s
---
apiVersion: berth/v1
kind: Topology
metadata: {name: hosts}
spec: {levels: [kubernetes.io/hostname]}
---
apiVersion: berth/v1
kind: Flavor
metadata: {name: plain}
spec: {nodeLabels: {kubernetes.io/hostname: n1}, topology: hosts}
---
apiVersion: berth/v1
kind: Queue
metadata: {name: research}
spec:
  parent: company
  order: strict
  stop: hold
  weight: 2
  preemption: {withinQueue: lowerPriority, reclaim: fairShare}
  quota: [{flavor: plain, resources: {cpu: {nominal: 200m, borrowingLimit: 100m, lendingLimit: 50m}}}]
---
apiVersion: berth/v1
kind: QueueAlias
metadata: {name: experiments}
spec: {queue: research}
---
apiVersion: berth/v1
kind: PriorityClass
metadata: {name: urgent}
spec: {value: 1000}
---
apiVersion: berth/v1
kind: Job
metadata: {name: held}
spec:
  queue: experiments
  priorityClass: urgent
  repair: gang
  timeLimit: 1h
  topology: {required: kubernetes.io/hostname}
  groups:
    - {name: workers, count: 2, task: {command: [echo, admitted], resources: {cpu: 100m}}}
---
apiVersion: berth/v1
kind: CronJob
metadata: {name: leap}
spec:
  schedule: 0 0 29 2 *
  timeZone: Europe/Paris
  overlap: replace
  keep: 1
  job: {task: {command: ["true"]}}
---
apiVersion: berth/v1
kind: CpuPools
metadata: {name: edge}
spec:
  nodeSelector: {role: edge}
  pools:
    fast: {type: exclusive, cpus: 4-7, policy: multiThreaded}
    common: {type: shared, cpus: 2-3}
