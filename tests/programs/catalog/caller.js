// Keeps a WebSocket to an echo server, and opens another when it closes. It runs in Node and in a page.
class Caller {
  #socket;
  #waiting = [];

  constructor(url, Socket) {
    const dial = () => {
      this.#socket = new Socket(url);
      this.#socket.onmessage = ({ data }) => this.#waiting.shift()(data === "hello");
      this.#socket.onerror = () => {};
      this.#socket.onclose = () => {
        for (const answer of this.#waiting.splice(0)) answer(false);
        setTimeout(dial, 100);
      };
    };
    dial();
  }

  call() {
    if (this.#socket.readyState !== this.#socket.OPEN) return false;
    this.#socket.send("hello");
    return new Promise((answer) => this.#waiting.push(answer));
  }
}

globalThis.Caller = Caller;
