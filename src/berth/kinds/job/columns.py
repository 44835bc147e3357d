"""Jobs and CronJobs in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, age, field, joined, node_names, time_until
from berth.model.names import Kind


def _runtimes(job: Json) -> str:
    holders = job["spec"].get("groups") or [job["spec"]]
    return ",".join(sorted({holder["task"]["runtime"] for holder in holders}))


DISPLAYS = {
    Kind.JOB: Display(
        {
            "QUEUE": field("spec", "queue"),
            "DONE": lambda job: f"{job['status']['succeeded']}/{job['status']['total']}",
            "FAILURES": field("status", "failures"),
            "EXIT": field("status", "exitCode"),
        },
        wide={
            "PRIORITY": field("spec", "priority"),
            "FLAVORS": joined("status", "flavors"),
            "EVICTIONS": field("status", "evictions"),
            "RUNTIME": _runtimes,
            "NODES": node_names,
        },
    ),
    Kind.CRON_JOB: Display(
        {
            "SCHEDULE": field("spec", "schedule"),
            "ZONE": field("spec", "timeZone"),
            "ACTIVE": lambda cron_job: len(cron_job["status"]["active"]),
            "LAST": lambda cron_job: age(cron_job["status"]["lastAt"]),
            "NEXT": lambda cron_job: time_until(cron_job["status"]["nextAt"]),
        },
        wide={"OVERLAP": field("spec", "overlap"), "QUEUE": field("spec", "job", "queue")},
        hidden=("SEEN",),
    ),
}
