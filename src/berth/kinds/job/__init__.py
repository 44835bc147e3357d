"""Job, a gang of members that start together or not at all, and CronJob, which makes one at each tick."""
