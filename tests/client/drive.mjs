// Runs the scenario in `node` or in a `browser`, behind proxies that spoil its connections. Each line
// of input is the port that the server now has. It prints a line once the subscriptions are under
// way, and then the results.

import { once } from "node:events";
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import http from "node:http";
import net from "node:net";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";

import { chromium } from "playwright-core";

import { run } from "./scenario.mjs";

const BYTES_FOR_A_CONNECTION = 40_000;
const SUBSCRIPTIONS = 4;
const FILES = ["/client/slotflow.js", "/tests/client/scenario.mjs"];

const [place, plan] = [process.argv[2], JSON.parse(process.argv[3])];
const ports = createInterface({ input: process.stdin });
let [port] = await once(ports, "line");
ports.on("line", (line) => (port = line));

async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `127.0.0.1:${server.address().port}`;
}

let replies = 0;
function proxy(spoil) {
  return net.createServer((client) => {
    const [upstream, budget] = [net.connect(Number(port), "127.0.0.1"), { left: BYTES_FOR_A_CONNECTION }];
    client.on("error", () => {}).on("close", () => upstream.destroy()).pipe(upstream);
    upstream.on("error", () => {}).on("close", () => budget.left > 0 && client.end());
    upstream.on("data", (bytes) => {
      if (budget.left <= 0) return;
      if (bytes.includes('"id":1') && ++replies === SUBSCRIPTIONS) console.log("subscribed");
      client.write(bytes.subarray(0, budget.left));
      if ((budget.left -= bytes.length) <= 0) spoil(client);
    });
  });
}

async function inBrowser(urls) {
  const pages = http.createServer(async ({ url }, response) => {
    if (!FILES.includes(url)) return response.end("<!doctype html>");
    response.setHeader("content-type", "text/javascript").end(await readFile(new URL(`../..${url}`, import.meta.url)));
  });
  const executablePath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium")).find(existsSync);
  if (!executablePath) throw new Error("this test needs `chromium` on the PATH");
  const browser = await chromium.launch({ executablePath });
  try {
    const page = await browser.newPage();
    await page.goto(`http://${await listen(pages)}/`);
    return await page.evaluate(async ([file, ...rest]) => (await import(file)).run(...rest), [FILES[1], urls, plan]);
  } finally {
    await browser.close();
  }
}

const urls = {
  cutting: `ws://${await listen(proxy((client) => client.end()))}`,
  freezing: `ws://${await listen(proxy(() => {}))}`,
  closed: `ws://${await listen(net.createServer((client) => client.destroy()))}`,
};
const results = await (place === "browser" ? inBrowser(urls) : run(urls, plan));
process.stdout.write(`${JSON.stringify(results)}\n`, () => process.exit());
