# A job every minute from Monday to Friday, Paris time. A turn is skipped while the job before it still runs.
#
#   berth apply -f examples/cron.yaml
#   berth get cronjobs
#   berth get jobs --watch
#   berth delete -f examples/cron.yaml
apiVersion: berth/v1
kind: CronJob
metadata: {name: report}
spec:
  schedule: "* * * * mon-fri"
  timeZone: Europe/Paris
  overlap: skip
  keep: 3
  job:
    timeLimit: 30s
    task:
      command: [df, -h, .]
