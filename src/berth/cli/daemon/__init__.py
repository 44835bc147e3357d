"""Running a server or an agent in this process."""
