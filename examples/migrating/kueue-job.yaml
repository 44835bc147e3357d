# Two Pods that start together in one rack, once kueue-queues.yaml has been applied too.
#   berth apply -f examples/migrating/kueue-job.yaml
#   berth logs job survey
apiVersion: batch/v1
kind: Job
metadata:
  name: survey
  labels: {kueue.x-k8s.io/queue-name: experiments}
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  suspend: true
  template:
    metadata:
      annotations: {kueue.x-k8s.io/podset-required-topology: example.com/rack}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: survey
          image: docker.io/library/busybox:1.37
          command: [sh, -c]
          args: ['echo "part $JOB_COMPLETION_INDEX on $NODE"; busybox sleep $(SECONDS_TO_RUN)']
          env:
            - {name: SECONDS_TO_RUN, value: "0"}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 500m, memory: 64Mi}
