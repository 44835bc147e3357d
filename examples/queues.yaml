# Two teams share 400m of CPU. Research borrows what production leaves idle, and gives it back on demand.
#
#   berth apply -f examples/queues.yaml    # sweep-1 and sweep-2 run, one on borrowed quota; sweep-3 is queued
#   berth get queues
#   berth why job sweep-3
#   berth run --queue production --cpu 200m -- echo urgent    # evicts a sweep, which then runs again
#   berth delete -f examples/queues.yaml
apiVersion: berth/v1
kind: Queue
metadata: {name: company}
---
apiVersion: berth/v1
kind: Queue
metadata: {name: production}
spec:
  parent: company
  quota:
    - resources:
        cpu: {nominal: 200m}
  preemption: {reclaim: any}
---
apiVersion: berth/v1
kind: Queue
metadata: {name: research}
spec:
  parent: company
  quota:
    - resources:
        cpu: {nominal: 200m, borrowingLimit: 200m}
  preemption: {withinQueue: lowerPriority}
---
apiVersion: berth/v1
kind: Job
metadata: {name: sweep-1}
spec:
  queue: research
  priority: 2
  task: {command: [sleep, 600], resources: {cpu: 200m}}
---
apiVersion: berth/v1
kind: Job
metadata: {name: sweep-2}
spec:
  queue: research
  priority: 1
  task: {command: [sleep, 600], resources: {cpu: 200m}}
---
apiVersion: berth/v1
kind: Job
metadata: {name: sweep-3}
spec:
  queue: research
  task: {command: [sleep, 600], resources: {cpu: 200m}}
