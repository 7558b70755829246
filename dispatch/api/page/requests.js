// Requests to the service. The token goes in a header, and lives as long as the tab.

const TOKEN = "dispatch token";
const TIMEOUT = 60_000;
const MAX_PAUSE = 10_000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => TOKEN in sessionStorage;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token.trim());
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Paths are relative, so that a proxy may put the page under a prefix. */
export async function request(path, params = {}, { timeout = TIMEOUT, ...options } = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null));
  // A header holds bytes, and a token need not be ASCII.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(TOKEN)));
  const response = await fetch(`${path}?${query}`, {
    ...options,
    headers: { Authorization: `Bearer ${token}` },
    cache: "no-store",
    signal: AbortSignal.timeout(timeout),
  });
  if (response.ok) return response;
  const { errors } = await response.json().catch(() => ({}));
  throw new Refused(response.status, errors?.join("; ") ?? `HTTP ${response.status}`);
}

export const get = async (...asked) => (await request(...asked)).json();
export const post = (path, params, body) =>
  request(path, params, { method: "POST", body: JSON.stringify(body) });

export const getIfAny = (path, params) =>
  get(path, params).catch((error) => {
    if (error.status === 404) return null;
    throw error;
  });

/** Repeats `update` every second while the tab can be seen. */
export class Poll {
  #update;
  #slowdown;
  #timer;
  #round = 0;
  #began = null; // when the update that is under way began

  /**
   * `update` is given a function that says whether its answer is still wanted. After a slow
   * update, the pause is `slowdown` times as long as that update took.
   */
  constructor(update, slowdown = 0) {
    this.#update = update;
    this.#slowdown = slowdown;
  }

  async start() {
    this.stop();
    const round = this.#round;
    this.#began = performance.now();
    const isWanted = () => round === this.#round;
    if (!document.hidden) await this.#update(isWanted);
    if (!isWanted()) return;
    const pause = Math.min(this.#slowdown * (performance.now() - this.#began), MAX_PAUSE);
    this.#began = null;
    this.#timer = setTimeout(() => this.start(), Math.max(pause, 1000));
  }

  /** After a stall: ends the pause, or keeps the stall from lengthening the next one. */
  hurry() {
    if (this.#began === null) this.start();
    else this.#began = performance.now();
  }

  stop() {
    this.#round += 1;
    clearTimeout(this.#timer);
  }
}
