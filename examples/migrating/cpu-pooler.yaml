# CPU-Pooler's pools on two CPUs, and a Pod whose containers each report where they run.
#   berth up --label role=radio
#   berth apply -f examples/migrating/cpu-pooler.yaml
#   berth logs job baseband
apiVersion: v1
kind: ConfigMap
metadata: {name: cpu-pooler-configmap, namespace: kube-system}
data:
  poolconfig-radio.yaml: |
    nodeSelector: {role: radio}
    pools:
      exclusive-fast: {cpus: "1"}
      shared-slow: {cpus: "0"}
---
apiVersion: v1
kind: Pod
metadata: {name: baseband}
spec:
  restartPolicy: Never
  containers:
    - name: modem
      image: docker.io/library/busybox:1.37
      command: &report
        - sh
        - -c
        - |
          while read -r key value; do [ "$key" = Cpus_allowed_list: ] && on=$value; done </proc/self/status
          echo "$0 exclusive=$EXCLUSIVE_CPUS shared=$SHARED_CPUS on=$on"
      args: [modem]
      resources:
        limits:
          nokia.k8s.io/exclusive-fast: 1
          nokia.k8s.io/shared-slow: 300
    - name: meter
      image: docker.io/library/busybox:1.37
      command: *report
      args: [meter]
      resources:
        limits: {nokia.k8s.io/shared-slow: 200}
    - name: janitor
      image: docker.io/library/busybox:1.37
      command: *report
      args: [janitor]
