// A Jupyter kernel for JavaScript and TypeScript, on nothing but Node. It runs code as a browser's console does: `await`
// works at the top level, and a name can be declared again. Arguments: this file, the connection file, the language.
(() => {
  const [fs, inspector, net, util, vm, modules] = ["fs", "inspector", "net", "util", "vm", "module"].map(require);
  const [, connectionFile, language] = process.argv.splice(1);
  const connection = JSON.parse(fs.readFileSync(connectionFile, "utf8"));
  const MAX_JSON_CHARS = 4 << 20;
  const [MORE, LONG, COMMAND] = [1, 2, 4];
  const DELIMITER = "<IDS|MSG>";
  const LOAD = 'globalThis[Symbol.for("import")]';
  const IMPORT = /^import\s*(?:([\w$]+)\s*,?\s*)?(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?\s*(?:from\s*)?("[^"]*"|'[^']*')/;

  if (language === "typescript" && !modules.stripTypeScriptTypes) throw new Error("TypeScript needs a newer Node.");

  // ZMTP 3.0, for one peer at each socket.

  function frame(payload, flags) {
    const head = Buffer.from([flags | LONG, 0, 0, 0, 0, 0, 0, 0, 0]);
    head.writeUIntBE(payload.length, 3, 6);
    return [head, payload];
  }

  function listen(port, socketType, onMessage) {
    let peer;
    net.createServer((socket) => {
      let unread = Buffer.alloc(0), greeted = false, frames = [];
      const greeting = Buffer.alloc(64);
      greeting.write("\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL", "latin1");
      const ready = Buffer.from(`\x05READY\x0bSocket-Type\0\0\0${String.fromCharCode(socketType.length)}${socketType}`);
      (peer = socket).write(Buffer.concat([greeting, ...frame(ready, COMMAND)]));
      socket.on("data", (data) => {
        unread = Buffer.concat([unread, data]);
        if (!greeted && unread.length >= 64) [unread, greeted] = [unread.subarray(64), true];
        for (let start; greeted && unread.length >= (start = unread[0] & LONG ? 9 : 2); ) {
          const flags = unread[0], end = start + (flags & LONG ? unread.readUIntBE(3, 6) : unread[1]);
          if (unread.length < end) break;
          if (!(flags & COMMAND)) frames.push(unread.toString("utf8", start, end));
          unread = unread.subarray(end);
          if (!(flags & (MORE | COMMAND))) onMessage(frames.splice(0));
        }
      });
    }).listen(`${connection.ip}-${port}`);
    return (type, content) => {
      const parts = [DELIMITER, "", ...[{ msg_type: type }, parent, {}, content].map((each) => JSON.stringify(each))];
      peer?.write(Buffer.concat(parts.flatMap((part, index) => frame(Buffer.from(part), index < 5 ? MORE : 0))));
    };
  }

  // Running code.

  const session = new inspector.Session();
  let parent = {}, count = 0, interrupt, handed;
  session.connect();
  globalThis[Symbol.for("hand over")] = (value) => (handed = value);
  globalThis[Symbol.for("import")] = (source, options) => import(source, options);

  function valueOf({ objectId, value, unserializableValue }) {
    const argument = objectId ? { objectId } : unserializableValue ? { unserializableValue } : { value };
    session.post("Runtime.evaluate", { expression: "globalThis" }, (_, global) => {
      const functionDeclaration = "function (value) { this[Symbol.for('hand over')](value) }";
      session.post("Runtime.callFunctionOn", { objectId: global.result.objectId, functionDeclaration, arguments: [argument] });
    });
    return handed;
  }

  // A console cannot import, so each `import` becomes a call of a function that can.
  function withoutImports(code) {
    let done = "", from = 0;
    for (const { index } of code.matchAll(/(?<![\w$.])import(?![\w$])/g)) {
      const rest = code.slice(index), found = index >= from && (IMPORT.exec(rest) ?? /^import(?=\s*\()/.exec(rest));
      if (!found || !isCode(done + code.slice(from, index), rest)) continue;
      const [statement, main, whole, named, source] = found;
      const targets = [main && `{default: ${main}}`, whole, named && `{${named.replace(/\s+as\s+/g, ": ")}}`];
      const bindings = targets.filter(Boolean).map((target) => `var ${target} = await ${LOAD}(${source});`);
      done += code.slice(from, index) + (source ? `;void await ${LOAD}(${source});${bindings.join("")}` : LOAD);
      from = index + statement.length;
    }
    return done + code.slice(from);
  }

  // In a string or a comment, the parser would not mind a stray character.
  function isCode(before, after) {
    try {
      new vm.Script(`async () => {${before}@${after}\n}`);
    } catch (error) {
      return error.message === "Invalid or unexpected token";
    }
    return false;
  }

  async function evaluate(expression) {
    const { result, exceptionDetails } = await new Promise((resolve) => {
      const options = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
      const post = () => session.post("Runtime.evaluate", options, (error, reply) => (error ? interrupt() : resolve(reply)));
      vm.runInContext("post()", Object.assign(interruptible, { post }), { breakOnSigint: true });
    });
    if (exceptionDetails) throw valueOf(exceptionDetails.exception);
    return valueOf(result);
  }

  function formats(value) {
    const data = { "text/plain": util.inspect(value) };
    if (Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)) {
      try {
        const text = JSON.stringify(value);
        if (text.length <= MAX_JSON_CHARS) data["application/json"] = JSON.parse(text);
      } catch {} // It has a cycle, or a BigInt.
    }
    return data;
  }

  async function execute({ code, silent }) {
    publish("execute_input", { execution_count: (count += !silent) });
    try {
      const source = language === "typescript" ? modules.stripTypeScriptTypes(code, { mode: "transform" }) : code;
      const interrupted = new Promise((_, reject) => (interrupt = () => reject(new Error("It was interrupted."))));
      const value = await Promise.race([interrupted, evaluate(withoutImports(source))]);
      if (value !== undefined && !silent) publish("execute_result", { data: formats(value) });
      return { status: "ok" };
    } catch (error) {
      const { name = "Error", message = util.inspect(error), stack = "" } = error instanceof Error ? error : {};
      return { status: "error", ename: name, evalue: message, traceback: [stack] };
    } finally {
      session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    }
  }

  const interruptible = vm.createContext({});
  const publish = listen(connection.iopub_port, "PUB", () => {});
  const answer = listen(connection.shell_port, "ROUTER", async (frames) => {
    const [header, , , content] = frames.slice(frames.indexOf(DELIMITER) + 2).map((each) => JSON.parse(each));
    parent = header;
    publish("status", { execution_state: "busy" });
    const reply = header.msg_type === "execute_request" ? await execute(content) : { status: "ok" };
    answer(header.msg_type.replace("request", "reply"), reply);
    publish("status", { execution_state: "idle" });
  });

  for (const name of ["stdout", "stderr"]) {
    process[name].write = (text, ...rest) => {
      publish("stream", { name, text: typeof text === "string" ? text : Buffer.from(text).toString() });
      rest.find((each) => typeof each === "function")?.();
      return true;
    };
  }
  process.removeAllListeners("warning");
  process.on("SIGINT", () => interrupt?.());
  process.on("uncaughtException", (error) => console.error(error));
})();
