// Follows slotflow's streams and views. Every message has a cursor, so a lost connection, a silent
// one and a reader that falls behind have one cure: subscribe again after the last message.

/** @import * as Api from "./index.d.ts" */

const FIRST_DELAY_MILLIS = 100;
const LONGEST_DELAY_MILLIS = 5000;
// The server's endings that subscribing again would not just repeat.
const PASSING = /^(the server is stopping|the subscriber fell|history has not been readable)/;

export class SubscriptionError extends Error {
  name = "SubscriptionError";
}

/**
 * Waits for a time, or until `signal` is aborted.
 * @param {number} millis
 * @param {AbortSignal} [signal]
 * @returns {Promise<void>}
 */
function pause(millis, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, millis);
    signal?.addEventListener("abort", end);
  });
}

/**
 * The frames of one connection. It returns why it ended, or nothing if the reader fell behind.
 * @param {string} url
 * @param {object} call
 * @param {Api.ConnectionOptions} options
 * @returns {AsyncGenerator<any, string | undefined>}
 */
async function* connect(url, call, options) {
  const { signal, idleMillis = 60_000, backlog = 50_000 } = options;
  const socket = new WebSocket(url);
  /** @type {string[]} */
  let waiting = [];
  /** @type {{ reason?: string } | undefined} */
  let ending;
  let [unread, hasHeard, wake] = [0, false, () => {}];
  /** @param {string} [reason] */
  const end = (reason) => {
    if (ending) return;
    ending = { reason };
    socket.onmessage = null;
    socket.close();
    wake();
  };
  const abort = () => end();
  const watchdog = setInterval(() => (hasHeard ? (hasHeard = false) : end("it was silent")), idleMillis);
  signal?.addEventListener("abort", abort);
  socket.onopen = () => socket.send(JSON.stringify({ jsonrpc: "2.0", id: 1, ...call }));
  socket.onerror = (event) => end(("message" in event && String(event.message)) || "the connection failed");
  socket.onclose = ({ reason }) => end(reason || "the connection was closed");
  socket.onmessage = ({ data }) => {
    waiting.push(data);
    hasHeard = true;
    // A WebSocket cannot be told to wait. The first frame is only the reply.
    if (++unread > Math.max(backlog, 2)) end();
    wake();
  };
  try {
    while (waiting.length || !ending) {
      if (!waiting.length) await new Promise((resolve) => (wake = () => resolve(0)));
      const frames = waiting;
      waiting = [];
      for (const frame of frames) {
        if (signal?.aborted) return undefined;
        unread--;
        yield JSON.parse(frame);
      }
    }
    return ending.reason;
  } finally {
    clearInterval(watchdog);
    signal?.removeEventListener("abort", abort);
    end();
  }
}

/**
 * The messages of a subscription, over as many connections as it takes.
 * @param {string} url
 * @param {string} method
 * @param {unknown} subject
 * @param {Api.ConnectionOptions & { after?: string }} options
 * @returns {AsyncGenerator<any, void>}
 */
async function* follow(url, method, subject, options) {
  const { signal, onRetry, idleMillis, backlog, ...asked } = options;
  let [hasBegun, failures] = [false, 0];
  while (!signal?.aborted) {
    const frames = connect(url, { method, params: [subject, asked] }, { signal, idleMillis, backlog });
    /** @type {string | undefined} */
    let reason;
    try {
      for (;;) {
        const { done, value: frame } = await frames.next();
        if (done) {
          reason = frame;
          break;
        } else if (frame.error) {
          throw new SubscriptionError([frame.error.message, frame.error.data].filter(Boolean).join(": "));
        } else if (frame.params?.error) {
          reason = String(frame.params.error);
          if (!PASSING.test(reason)) throw new SubscriptionError(reason);
          break;
        }
        hasBegun = true;
        if (frame.params) {
          [asked.after, failures] = [frame.params.result.cursor ?? asked.after, 0];
          yield frame.params.result;
        }
      }
    } finally {
      await frames.return(undefined);
    }
    if (reason === undefined || signal?.aborted) continue;
    // A wrong address or key would otherwise look like a quiet chain.
    if (!hasBegun) throw new SubscriptionError(`cannot subscribe: ${reason}`);
    onRetry?.(reason);
    const delay = Math.min(FIRST_DELAY_MILLIS * 2 ** failures++, LONGEST_DELAY_MILLIS);
    await pause((delay * (1 + Math.random())) / 2, signal);
  }
}

/**
 * How many of a stream's messages, whose slots never fall, are not above `slot`.
 * @param {Api.Data[]} held
 * @param {number} slot
 */
function countUpTo(held, slot) {
  return held.findLastIndex((data) => data.slot <= slot) + 1;
}

/** @type {typeof Api.subscribe} */
export async function* subscribe(url, query, options = {}) {
  /** @type {Api.Data[]} */
  const pending = [];
  for await (const message of follow(url, "streamSubscribe", query, options)) {
    if (message.type === "rollback") message.undone = pending.splice(countUpTo(pending, message.slot)).reverse();
    else if (message.type === "finalized") message.final = pending.splice(0, countUpTo(pending, message.slot));
    else apply(pending, message);
    yield message;
    if (message.type === "end") return;
  }
}

/** @type {typeof Api.subscribeView} */
export function subscribeView(url, name, options = {}) {
  return follow(url, "viewSubscribe", name, options);
}

/** @type {typeof Api.apply} */
export function apply(held, message) {
  if (message.type === "transaction" || message.type === "block") held.push(message);
  else if (message.type === "rollback") held.length = countUpTo(held, message.slot);
}

/** @type {typeof Api.applyToView} */
export function applyToView(rows, message) {
  if (message.type !== "changes") return message.type === "snapshot" ? message.rows : rows;
  /** @type {Map<string, { row: Api.Item, diff: number }>} */
  const changes = new Map();
  for (const { diff, ...row } of message.rows) {
    const key = JSON.stringify(row);
    changes.set(key, { row, diff: diff + (changes.get(key)?.diff ?? 0) });
  }
  const hasRemovals = message.rows.some((row) => row.diff < 0);
  const kept = rows.filter((row) => {
    const change = hasRemovals ? changes.get(JSON.stringify(row)) : undefined;
    return !(change && change.diff < 0 && change.diff++);
  });
  return kept.concat([...changes.values()].flatMap(({ row, diff }) => Array(Math.max(diff, 0)).fill(row)));
}
