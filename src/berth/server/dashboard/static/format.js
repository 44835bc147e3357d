// Numbers, quantities and times as people read them.

const SPANS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
const PREFIXES = "kMGTPE";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

let offsetMs = 0;

export function setClock(serverTime) {
  offsetMs = Date.parse(serverTime) - Date.now();
}

/** The server's time. Ages are measured against it, so a browser whose clock is wrong still shows them right. */
export function now() {
  return Date.now() + offsetMs;
}

export function count(number) {
  return WHOLE.format(number);
}

export function brief(number) {
  return (number < 100 ? SHORT : WHOLE).format(number);
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function rate(perSecond) {
  return perSecond === null ? null : `${brief(perSecond)}/s`;
}

/** In its two largest units, such as `2m5s`. */
export function duration(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  const at = SPANS.findIndex(([, size]) => seconds >= size);
  if (at < 0) return "0s";
  const [[unit, size], smaller] = SPANS.slice(at);
  const rest = smaller ? Math.floor((seconds % size) / smaller[1]) : 0;
  return `${Math.floor(seconds / size)}${unit}${rest ? rest + smaller[0] : ""}`;
}

export function age(time) {
  return time && duration(now() - Date.parse(time));
}

export function until(time) {
  return time && `in ${duration(Date.parse(time) - now())}`;
}

/** With the date, unless that is today's. */
export function timeOfDay(milliseconds) {
  const [then, today] = [new Date(milliseconds), new Date(now())];
  return then.toDateString() === today.toDateString() ? then.toLocaleTimeString() : then.toLocaleString();
}

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), PREFIXES.length);
  return `${brief(number / 1024 ** power)} ${power ? `${PREFIXES[power - 1].toUpperCase()}i` : ""}B`;
}

/** The number that one of the server's quantities stands for, such as `500m` or `64Mi`. */
export function amount(quantity = "0") {
  const [, digits, prefix, binary] = /^(\d+)([mkKMGTPE]?)(i?)$/.exec(quantity);
  if (prefix === "m") return digits / 1000;
  const power = prefix ? PREFIXES.toUpperCase().indexOf(prefix.toUpperCase()) + 1 : 0;
  return digits * (binary ? 1024 : 1000) ** power;
}

export function showAmount(resource, number) {
  return resource === "memory" && number ? bytes(number) : brief(number);
}

export function percent(part, whole) {
  return `${(whole > 0 ? 100 * Math.min(Math.max(part / whole, 0), 1) : 0).toFixed(2)}%`;
}

export function slotName({ stage, index }) {
  return stage ? `${stage}/${index}` : `${index}`;
}

/** For sorting, with `rack-2` before `rack-10`. */
export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;
