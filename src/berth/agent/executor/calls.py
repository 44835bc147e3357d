"""The node's answers to the server's calls."""

import asyncio

import msgspec

from berth.agent.executor.executor import Executor
from berth.agent.host import HostError
from berth.agent.link.tunnels import Tunnels
from berth.agent.storage import logs
from berth.model.errors import BerthError
from berth.model.link.calls import (
    BaseNames,
    Call,
    DescribeImage,
    FindTail,
    FireAlarm,
    ListBase,
    ListInventory,
    LogChunk,
    MeasureTask,
    OpenTunnel,
    Question,
    ReadLog,
    Reply,
)
from berth.router.downstream import alarm
from berth.router.routing.table import RouteTable
from berth.system.clock import uptime

FOLLOW_POLL_S = 0.05


async def reply_to(call: Call, executor: Executor, tunnels: Tunnels, routes: RouteTable) -> Reply:
    try:
        answer = await _answer(call.question, executor, tunnels, routes)
        return Reply(call.id, msgspec.Raw(msgspec.msgpack.encode(answer)))
    except (OSError, HostError) as error:
        return Reply(call.id, error=str(error))
    except BerthError as error:
        return Reply(call.id, error=error.message, code=error.code)


async def _answer(question: Question, executor: Executor, tunnels: Tunnels, routes: RouteTable) -> msgspec.Struct:
    match question:
        case ReadLog():
            return await _read_log(question, executor)
        case FindTail():
            path = executor.home.log(question.attempt)
            return await asyncio.to_thread(logs.find_tail, path, question.lines, question.within_s)
        case ListInventory():
            return await executor.inventory()
        case MeasureTask():
            return await executor.usage(question.attempt)
        case OpenTunnel():
            return await tunnels.open(question)
        case FireAlarm():
            return await alarm.fire(routes, question)
        case DescribeImage():
            return await executor.runtime_of(question.attempt).describe_image(question.attempt)
        case ListBase():
            return BaseNames(await executor.runtime_of(question.attempt).list_base(question.attempt, question.folder))
        case _:
            return await executor.storage.transfers.answer(question)


async def _read_log(question: ReadLog, executor: Executor) -> LogChunk:
    deadline = uptime() + question.wait_s
    while True:
        chunk = logs.read(executor.home.log(question.attempt), question.offset)
        if chunk.data or chunk.after_gap or uptime() >= deadline:
            return chunk
        if not executor.monitors.is_running(question.attempt):
            deadline = 0
        await asyncio.sleep(FOLLOW_POLL_S)
