# Two tasks that start together or not at all. The job fails at its third failure in a row.
#
#   berth apply -f examples/job.yaml
#   berth wait job hello --for Succeeded
#   berth logs job hello --index 1
apiVersion: berth/v1
kind: Job
metadata:
  name: hello
  labels: {team: docs}
spec:
  count: 2
  recovery:
    maxFailures: 3
  task:
    command: [sh, hello.sh]
    env:
      GREETING: Hello
    resources: {cpu: 100m, memory: 32Mi}
    files:
      hello.sh: |
        echo "$GREETING from process $$"
