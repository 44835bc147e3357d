# A node group. Copy it under another name for each further one.
apiVersion: v1
kind: PodTemplate
metadata:
  name: general
  labels: {berth/group: general}
  annotations:
    berth/min: "1"
    berth/max: "10"
    berth/margin: "1"
    berth/idle: 5m
    berth/runtimes: process,gvisor
    # Less memory than the container has, to leave some for the agent.
    berth/capacity: memory=7Gi
template:
  metadata:
    labels: {app.kubernetes.io/name: berth-agent}
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    # For checkpoints and tasks' own grace, and then up to 120 s for snapshots to reach the server.
    terminationGracePeriodSeconds: 600
    containers:
      - name: agent
        image: berth
        args:
          - kubernetes
          - agent
          - --options-file=/etc/berth/options
          - --router-host=$(POD_IP)
          - --advertise=$(POD_IP)
          - --health-port=7402
        env:
          - {name: BERTH_DATA_DIR, value: /var/lib/berth}
          - {name: BERTH_SERVER, value: "berth:7400"}
          - name: BERTH_TOKEN
            valueFrom: {secretKeyRef: {name: berth-tokens, key: agent}}
          - name: POD_IP
            valueFrom: {fieldRef: {fieldPath: status.podIP}}
        lifecycle:
          # Where the image's stop signal is not honoured, SIGTERM would end the agent and save nothing.
          preStop:
            exec: {command: [berth, down]}
        ports:
          - {name: router, containerPort: 7401}
          - {name: health, containerPort: 7402}
        # No liveness probe: the container's end is its tasks' end too, and the server notices a silent node by itself.
        readinessProbe:
          httpGet: {port: health, path: /readyz/router}
          timeoutSeconds: 5
        resources:
          requests: {cpu: "2", memory: 8Gi}
          limits: {memory: 8Gi}
        securityContext: {privileged: true}
        volumeMounts:
          - {name: data, mountPath: /var/lib/berth}
          - {name: options, mountPath: /etc/berth, readOnly: true}
    volumes:
      - {name: data, emptyDir: {}}
      - name: options
        downwardAPI:
          items:
            - path: options
              fieldRef: {fieldPath: "metadata.annotations['berth/agent-options']"}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-router
spec:
  selector: {app.kubernetes.io/name: berth-agent}
  ports:
    - {name: router, port: 7401}
