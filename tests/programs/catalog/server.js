const http = require("node:http");
const { WebSocket, WebSocketServer } = require("ws");
require("./caller.js");

const entries = [];
const streams = new Set();
let caller;

const commands = {
  append: (number) => entries[entries.push(Number(number)) - 1],
  entries: (start) => entries.slice(Number(start)),
  clients: () => sockets.clients.size + streams.size,
  dial: (url) => Boolean((caller = new Caller(url, WebSocket))),
  call: () => caller.call(),
};

const server = http.createServer((request, response) => {
  if (request.url !== "/stream") return response.end();
  streams.add(response.on("close", () => streams.delete(response)));
  response.write("This never ends.\n");
});

const sockets = new WebSocketServer({ server }).on("connection", (socket) => {
  socket.on("error", console.error).on("message", async (text) => {
    const [name, argument] = String(text).split(" ");
    socket.send(JSON.stringify(await commands[name](argument)));
  });
});

server.listen(process.env.PORT);
