# Kueue's own kinds: a budget of two CPUs, on nodes that are grouped into racks.
#   berth up --label pool=batch --label example.com/rack=a
#   berth apply -f examples/migrating/kueue-queues.yaml
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata: {name: hall}
spec:
  levels:
    - nodeLabel: example.com/rack
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: racked}
spec:
  nodeLabels: {pool: batch}
  topologyName: hall
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: research}
spec:
  namespaceSelector: {}
  preemption: {withinClusterQueue: LowerPriority}
  resourceGroups:
    - coveredResources: [cpu, memory]
      flavors:
        - name: racked
          resources:
            - {name: cpu, nominalQuota: 2}
            - {name: memory, nominalQuota: 1Gi}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: experiments, namespace: default}
spec: {clusterQueue: research}
