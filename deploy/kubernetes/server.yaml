apiVersion: v1
kind: Service
metadata:
  name: berth
spec:
  selector: {app.kubernetes.io/name: berth-server}
  ports:
    - {name: api, port: 7400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-server
spec:
  serviceName: berth
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: berth-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: berth
          args: [server, --host=0.0.0.0, --advertise=berth.$(NAMESPACE).svc]
          env:
            - {name: BERTH_DATA_DIR, value: /var/lib/berth/server}
            - {name: BERTH_LOG_FORMAT, value: json}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: api, containerPort: 7400}
          # Not the whole of /readyz: it takes a server in reach to make room on its disk, or to confirm a restore.
          readinessProbe:
            httpGet: {scheme: HTTPS, port: api, path: /readyz/leader}
            timeoutSeconds: 5
          startupProbe:
            httpGet: {scheme: HTTPS, port: api, path: /livez}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {scheme: HTTPS, port: api, path: /livez}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/berth}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
