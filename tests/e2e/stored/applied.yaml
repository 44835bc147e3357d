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
kind: ServiceAlias
metadata: {name: front}
spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}], allowFrom: [shop]}
---
apiVersion: berth/v1
kind: QueueAlias
metadata: {name: experiments}
spec: {queue: research}
---
apiVersion: berth/v1
kind: Quota
metadata: {name: limits, namespace: closed}
spec: {network: closed}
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
---
apiVersion: berth/v1
kind: Volume
metadata: {name: models}
spec: {size: 16Mi}
---
apiVersion: berth/v1
kind: Route
metadata: {name: front}
spec:
  host: shop.example.com
  paths: [{prefix: /, to: front, port: 80}, {prefix: /count, to: c1}]
  allowHttp: true
