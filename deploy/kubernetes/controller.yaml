apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-controller
rules:
  - {apiGroups: [""], resources: [podtemplates], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller}
---
# For the labels of the machine that a pod was given.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-controller
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-controller}
subjects:
  - {kind: ServiceAccount, name: berth-controller}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-controller
spec:
  # Two at once would each add the pods that are lacking.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: berth-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth-controller}
    spec:
      serviceAccountName: berth-controller
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: berth
          args: [kubernetes, run]
          env:
            - {name: BERTH_SERVER, value: "berth:7400"}
            - name: BERTH_TOKEN
              valueFrom: {secretKeyRef: {name: berth-tokens, key: controller}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
