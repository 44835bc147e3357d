# Would these jobs fit on these nodes, and where? No server is needed, and nothing runs.
#
#   berth plan -f examples/plan.yaml
#
# "train" takes rack r2, the only one that holds it whole. "tune" would fit in what is left, but not in one rack.
# "sweep" only prefers one rack, so it spreads over both.
apiVersion: berth/v1
kind: Topology
metadata: {name: default}
spec:
  levels: [rack, kubernetes.io/hostname]
---
apiVersion: berth/v1
kind: Node
metadata: {name: a, labels: {rack: r1}}
spec:
  capacity: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
---
apiVersion: berth/v1
kind: Node
metadata: {name: b, labels: {rack: r2}}
spec:
  capacity: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
---
apiVersion: berth/v1
kind: Node
metadata: {name: c, labels: {rack: r2}}
spec:
  capacity: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
---
apiVersion: berth/v1
kind: Job
metadata: {name: train}
spec:
  count: 6
  topology: {required: rack}
  task:
    command: [python3, train.py]
    resources: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
---
apiVersion: berth/v1
kind: Job
metadata: {name: tune}
spec:
  count: 5
  topology: {required: rack}
  task:
    command: [python3, tune.py]
    resources: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
---
apiVersion: berth/v1
kind: Job
metadata: {name: sweep}
spec:
  count: 5
  topology: {preferred: rack}
  task:
    command: [python3, sweep.py]
    resources: {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
