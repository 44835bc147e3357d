"""Runs a server, an agent or both in this process, until a signal ends it.

SIGTERM and SIGHUP end the process and leave tasks running, to be adopted. SIGINT first has the node leave: it suspends
its actors and stops its tasks. A second signal does not wait for that. But while the machine is shutting down, every
signal has the node leave, and none cuts that short.
"""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import uvloop

from berth.agent.app import AgentSettings, running_agent, usual_name
from berth.agent.linux.systemd import is_shutting_down
from berth.agent.runner import Runner
from berth.cli.daemon.systemd import SystemdNotifier
from berth.cli.render.output import note
from berth.model.api.access import Role
from berth.model.errors import BerthError, Unavailable
from berth.model.link.messages import NodeInfo
from berth.server.app import ServerSettings, running_server
from berth.server.auth.tls import UserCertificate
from berth.server.certificates.settings import AcmeSettings
from berth.server.control.loop import ControlLoop
from berth.server.ha.server import running_ha_server
from berth.store.database import describe
from berth.system import heap, logs
from berth.system.cancellation import in_thread

__all__ = ["AcmeSettings", "AgentSettings", "ServerSettings", "UserCertificate", "run", "usual_name"]

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_OPEN_FILES = 65_536


def run(
    server: ServerSettings | None,
    agent: AgentSettings | None,
    *,
    servers: Sequence[str] = (),
    token: str = "",
    leave_at_once: bool = False,
    log_format: str = "text",
    log_level: str = "info",
) -> None:
    logs.configure(log_format, log_level, agent.name.lower() if agent else None)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))
    # What the imports made lives for ever, and need not lengthen every full collection.
    gc.freeze()
    heap.collect_less_often()
    heap.use_one_arena()
    try:
        uvloop.run(_serve(server, agent, servers, token, leave_at_once, _note if log_format == "text" else log.info))
    except Exception as failure:
        error = failure.exceptions[0] if isinstance(failure, ExceptionGroup) else failure
        if log_format == "text":
            raise error from None
        # The reason for its end is the line that a collector of JSON can least afford to lose.
        log.error("%s", error, exc_info=None if isinstance(error, BerthError) else error)
        raise SystemExit(error.exit_code if isinstance(error, BerthError) else 1) from None


async def _serve(
    server: ServerSettings | None,
    agent: AgentSettings | None,
    servers: Sequence[str],
    token: str,
    leave_at_once: bool,
    report: Callable[[str], None],
) -> None:
    notifier = SystemdNotifier()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
        for upkeep in (heap.keep_trimmed(), heap.keep_collected()):
            stack.callback(tasks.create_task(upkeep).cancel)
        if server and isinstance(server.database, str):
            address = await stack.enter_async_context(running_ha_server(server, tasks))
            report(f"The API is at {address}. State is in {describe(server.database)}.")
        elif server:
            context = await stack.enter_async_context(running_server(server, tasks))
            servers, token = [context.local_address], context.tokens.create_ephemeral(Role.AGENT)
            report(f"The API is at {context.address}. State is in {server.folder}.")
        if agent is None:
            stack.callback(tasks.create_task(notifier.run()).cancel)
            await signals.get()
            return
        runner, node = await stack.enter_async_context(running_agent(agent, servers, token, tasks))
        for work in (_announce_ready(runner, node, report), notifier.run()):
            stack.callback(tasks.create_task(work).cancel)
        if leave_at_once or await _unless_finished(runner, _is_told_to_leave(signals)):
            if server and _is_on_hold(context.control):
                report("The restore has not been confirmed, so tasks are left as they are.")
                return
            report("Suspending actors and stopping tasks.")
            if server:
                # Its own server is moments away, and should hear how each task ended.
                await _unless_finished(runner, runner.joined.wait())
            runner.leave()
            await _unless_finished(runner, _second_signal(signals))


async def _is_told_to_leave(signals: asyncio.Queue[signal.Signals]) -> bool:
    return await signals.get() is signal.SIGINT or await in_thread(is_shutting_down)


async def _second_signal(signals: asyncio.Queue[signal.Signals]) -> None:
    """Returns at a signal that is not the machine's own, as it shuts down."""
    await signals.get()
    while await in_thread(is_shutting_down):
        await signals.get()


def _is_on_hold(control: ControlLoop) -> bool:
    with suppress(Unavailable):
        return control.cluster.on_hold
    return False


async def _unless_finished(runner: Runner, work: Awaitable[T]) -> T | None:
    """The result of `work`; or None if the agent finishes first, which raises if it failed."""
    task = asyncio.ensure_future(work)
    either: list[asyncio.Future[Any]] = [task, runner.finished]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not runner.finished.done():
            return task.result()
        runner.finished.result()
        return None
    finally:
        task.cancel()


async def _announce_ready(runner: Runner, node: NodeInfo, report: Callable[[str], None]) -> None:
    await runner.joined.wait()
    report(f'Node "{node.name}" is ready, with {", ".join(sorted(node.runtimes))}. The router is at {node.router}.')
    for runtime, why in node.missing_runtimes.items():
        report(f"No {runtime} here: {why}")


def _note(text: str) -> None:
    """A closed terminal or a full disk is no reason to stop."""
    with suppress(OSError):
        note(text)
