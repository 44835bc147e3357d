apiVersion: v1
kind: Namespace
metadata:
  name: berth
  labels:
    # Agents make cgroups, network namespaces and sandboxes.
    pod-security.kubernetes.io/enforce: privileged
