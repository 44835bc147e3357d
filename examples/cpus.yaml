# CPU 1 is given to one task at a time. Everything else shares CPU 0, since no CPU is left for a default pool.
#
#   berth apply -f examples/cpus.yaml
#   berth get cpus
#   berth logs job poller
#   berth delete -f examples/cpus.yaml
#
# CPUs 0 and 1 must be different cores. If `lscpu -p` shows that they are threads of one, choose others, or start
# Berth with --cpu-topology and a copy of that output in which they are not.
apiVersion: berth/v1
kind: CpuPools
metadata: {name: small}
spec:
  pools:
    fast: {type: exclusive, cpus: 1}
    common: {type: shared, cpus: 0}
---
apiVersion: berth/v1
kind: Job
metadata: {name: poller}
spec:
  task:
    cpuPools: {fast: 1, common: 200m}
    processes:
      - pool: fast
        command: [sh, -c, "echo polling on $(EXCLUSIVE_CPUS); exec sleep 600"]
      - pool: common
        command: [sh, -c, "echo reporting on $(SHARED_CPUS); exec sleep 600"]
