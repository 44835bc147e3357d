// Keeping what is shown fresh, and knowing when it is not.

const PERIOD_MS = 1000;
const STALE_AFTER_MS = 5000;
const REST_PER_WORK = 4;
const MAX_REST_MS = 3000;
const HIDDEN_GRACE_MS = 10_000;

/** Loads something again and again, one load at a time, while the tab can be seen. */
export class Poll {
  data = null;
  error = null;
  #askedAt = Date.now();
  #timer = null;
  #round = 0;

  constructor(load, changed, periodMs = PERIOD_MS) {
    Object.assign(this, { load, changed, periodMs });
    this.refresh();
  }

  /** Counted from when `data` was asked for, by the wall clock, which runs on while a laptop sleeps. */
  get ageMs() {
    return Date.now() - this.#askedAt;
  }

  get stale() {
    return this.error !== null || this.ageMs > STALE_AFTER_MS;
  }

  async refresh() {
    this.stop();
    const [round, askedAt] = [this.#round, Date.now()];
    const outcome = await this.load().then(
      (data) => ({ data, error: null }),
      (error) => ({ error }),
    );
    if (round !== this.#round) return;
    Object.assign(this, outcome);
    if (!this.error) this.#askedAt = askedAt;
    // A server that is slow to answer is asked less often.
    const earnedMs = Math.min((Date.now() - askedAt) * REST_PER_WORK, MAX_REST_MS);
    const restMs = this.error ? PERIOD_MS : Math.max(this.periodMs, earnedMs);
    this.#timer = setTimeout(() => visible().then(() => round === this.#round && this.refresh()), restMs);
    this.changed();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#round += 1;
  }
}

/**
 * Runs `read(signal)`, which reads an endless reply, and again after each failure. Returns a function that ends it.
 * A hidden tab lets go, since a browser has only six connections to a server for all its tabs.
 */
export function follow(read, failed) {
  const ended = new AbortController();
  (async () => {
    while (!ended.signal.aborted) {
      const round = new AbortController();
      const signal = AbortSignal.any([ended.signal, round.signal]);
      whenLongHidden(() => round.abort(), signal);
      try {
        return await read(signal);
      } catch (error) {
        if (!ended.signal.aborted) failed(error);
      } finally {
        round.abort();
      }
      await new Promise((resolve) => setTimeout(resolve, PERIOD_MS)).then(visible);
    }
  })();
  return () => ended.abort();
}

function visible() {
  if (!document.hidden) return Promise.resolve();
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

function whenLongHidden(act, signal) {
  let timer = null;
  const look = () => {
    clearTimeout(timer);
    if (document.hidden) timer = setTimeout(act, HIDDEN_GRACE_MS);
  };
  document.addEventListener("visibilitychange", look, { signal });
  look();
}
