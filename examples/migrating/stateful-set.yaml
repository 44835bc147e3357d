# Two replicas, each of which counts its starts on a volume of its own.
#   berth apply -f examples/migrating/stateful-set.yaml
#   curl http://diary.default.localhost:7401/
#   berth get volumes
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: diary
spec:
  serviceName: diary
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: diary}
  template:
    metadata:
      labels: {app: diary}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: diary
          image: docker.io/library/busybox:1.37
          command: [sh, -c]
          args: ['echo "$HOSTNAME started" >>/data/index.html; exec httpd -f -p 8080 -h /data']
          ports:
            - containerPort: 8080
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Mi}
