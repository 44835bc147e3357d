from caller import Caller
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute

entries, sockets = [], set()


async def obey(command, argument):
    match command:
        case "append":
            entries.append(int(argument))
            return entries[-1]
        case "entries":
            return entries[int(argument) :]
        case "clients":
            return len(sockets)
        case "dial":
            app.state.caller = Caller(argument)
            return True
        case "call":
            return await app.state.caller.call()


async def serve(socket):
    await socket.accept()
    sockets.add(socket)
    try:
        async for text in socket.iter_text():
            await socket.send_json(await obey(*text.split(" ")))
    finally:
        sockets.remove(socket)


app = Starlette(routes=[WebSocketRoute("/", serve)])
