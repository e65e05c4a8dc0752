// What a user of the client would write. It runs as it is in Node and in a page.

import { apply, applyToView, subscribe, subscribeView } from "../../client/slotflow.js";

const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis));

async function stream(url, { query, last }, options, delay = 0) {
  const result = { held: [], final: [], undone: 0, added: 0, retries: [] };
  const onRetry = (reason) => result.retries.push(reason);
  for await (const message of subscribe(url, query, { ...options, onRetry })) {
    apply(result.held, message);
    result.added += Number(["transaction", "block"].includes(message.type));
    result.undone += message.undone?.length ?? 0;
    result.final.push(...(message.final ?? []));
    if (delay) await sleep(delay);
    if (!options.toSlot && message.type === "finalized" && message.slot === last) break;
  }
  return result;
}

async function view(url, { last }, options) {
  let rows = [];
  for await (const message of subscribeView(url, "program_activity", options)) {
    rows = applyToView(rows, message);
    if (message.slot === last) return rows;
  }
}

async function refusal(url, query, options) {
  try {
    for await (const message of subscribe(url, query, options)) void message;
    return "it ended";
  } catch (error) {
    return `${error.name}: ${error.message}`;
  }
}

/** `urls` are of a proxy that cuts connections, of one that freezes them, and of a closed port. */
export async function run({ cutting, freezing, closed }, plan) {
  const [live, past] = [{ fromSlot: plan.first }, { fromSlot: plan.first, toSlot: plan.last }];
  const results = await Promise.all([
    stream(cutting, plan, { ...live, commitment: "processed" }),
    stream(freezing, plan, { ...live, idleMillis: 500 }),
    stream(cutting, plan, { ...past, backlog: 5 }, 2),
    view(cutting, plan, { commitment: "processed" }),
  ]);
  const refusals = [
    await refusal(cutting, { instruction: [] }),
    await refusal(cutting, {}, { after: `${plan.first}.${"1".repeat(32)}` }),
    await refusal(cutting, {}, { toSlot: plan.first }),
    await refusal(closed, {}),
    await refusal(cutting, {}, { signal: AbortSignal.timeout(100) }),
  ];
  return { view: results.pop(), streams: results, refusals };
}
