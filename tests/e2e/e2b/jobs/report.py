"""A whole job, for any release of E2B's Python client. It prints what the test expects."""

from e2b import CommandExitException, Sandbox, SandboxQuery

sandbox = Sandbox.create(metadata={"job": "a report"}, envs={"FACTOR": "7"}, timeout=100)
sandbox.files.write("in/numbers", "1\n2\n3\n")
worker = sandbox.commands.run(
    "read go; awk '{s += $1} END {print s * ENVIRON[\"FACTOR\"]}' in/numbers >sum", background=True, stdin=True
)
worker.disconnect()
sandbox.pause()
(found,) = Sandbox.list(SandboxQuery(metadata={"job": "a report"})).next_items()
print(found.state.value, sandbox.is_running())

sandbox = Sandbox.connect(found.sandbox_id)
worker = sandbox.commands.connect(worker.pid)
sandbox.commands.send_stdin(worker.pid, "go\n")
worker.wait()
print(sandbox.files.read("sum").strip(), *sorted(each.name for each in sandbox.files.list("in")))
try:
    sandbox.commands.run("whoami; exit 3")
except CommandExitException as error:
    print(error.stdout.strip(), error.exit_code)
print(sandbox.get_metrics()[-1].mem_used > 0, sandbox.kill())
