"""The table of envd's routes."""

from berth.server.e2b.envd import filesystem, processes, transfers
from berth.server.e2b.envd.connect import client_stream, server_stream, unary
from berth.server.e2b.route import InSandbox, Route

PROCESS = {
    "Start": server_stream(processes.start, processes.Start, processes.KEEP_ALIVE),
    "Connect": server_stream(processes.connect, processes.Selected, processes.KEEP_ALIVE),
    "List": unary(processes.list_processes, processes.Empty),
    "SendInput": unary(processes.send_input, processes.SendInput),
    "StreamInput": client_stream(processes.stream_input, processes.InputEvent),
    "CloseStdin": unary(processes.close_stdin, processes.Selected),
    "Update": unary(processes.update, processes.Update),
    "SendSignal": unary(processes.send_signal, processes.SendSignal),
}

FILESYSTEM = {
    "Stat": unary(filesystem.describe, filesystem.AtPath),
    "ListDir": unary(filesystem.list_folder, filesystem.ListDir),
    "MakeDir": unary(filesystem.make_folder, filesystem.AtPath),
    "Move": unary(filesystem.move, filesystem.Move),
    "Remove": unary(filesystem.remove, filesystem.AtPath),
    "WatchDir": server_stream(filesystem.watch, filesystem.Watch, filesystem.KEEP_ALIVE),
    "CreateWatcher": unary(filesystem.create_watcher, filesystem.Watch),
    "GetWatcherEvents": unary(filesystem.read_watcher, filesystem.Watcher),
    "RemoveWatcher": unary(filesystem.remove_watcher, filesystem.Watcher),
}

ROUTES: list[Route] = [
    *(InSandbox("POST", f"/process.Process/{name}", handler) for name, handler in PROCESS.items()),
    *(InSandbox("POST", f"/filesystem.Filesystem/{name}", handler) for name, handler in FILESYSTEM.items()),
    InSandbox("GET", "/files", transfers.download),
    InSandbox("POST", "/files", transfers.upload),
    InSandbox("GET", "/envs", processes.show_environment),
]
