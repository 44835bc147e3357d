// The server's time. Ages are measured against it, so a browser whose clock is wrong still shows them right.

let offsetMs = 0;

export function setClock(serverTime) {
  offsetMs = Date.parse(serverTime) - Date.now();
}

export function now() {
  return Date.now() + offsetMs;
}
