"""The simulated chain that the benchmarks of history read: its stores, and values to look up."""

import argparse
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from servers import CLICKHOUSE, INSTRUCTIONS_IN_A_BLOCK, Http, free_port, serving, usage

BUILT_IN = Path(__file__).parents[2] / "configs" / "views"
NO_VIEWS = {path.stem: "false" for path in BUILT_IN.glob("*.sql")}
# Few tables, to spare the disk. `onefold` has the same ones, to compare it with.
TENFOLD = "keep: {tables: [instructions, balances]}"


@contextmanager
def loaded(args: argparse.Namespace, name: str, store: str = "") -> Iterator[Http]:
    """A server that has the chain. A folder that an earlier run filled is used as it is."""
    folder, port = args.folder / name, free_port()
    folder.mkdir(parents=True, exist_ok=True)
    feed, done = folder / "chain.geyser", folder / "loaded"
    feed.unlink(missing_ok=True)
    os.mkfifo(feed)
    config = f"port: {port}\nsources: {{chain: {{files: chain.geyser}}}}\nstore: {{{store}}}"
    config += "\nrate_limit: false"
    rows = args.rows * (10 if name.endswith("tenfold") else 1)
    if store.startswith(TENFOLD):
        config += f"\nviews: {json.dumps(NO_VIEWS)}"
    (folder / "config.yaml").write_text(config)
    with serving([args.slotflow, "run", str(folder / "config.yaml")], port) as (server, pid):
        if not done.exists():
            words = ["simulate", "--out", "-", "--forks", "0", "--seed", args.seed]
            blocks = ["--blocks", str(rows // INSTRUCTIONS_IN_A_BLOCK)]
            with feed.open("wb") as pipe:
                simulator = subprocess.Popen([args.slotflow, *words, *blocks], stdout=pipe)
            busy, memory = 1.0, []
            while simulator.poll() is None or busy > 0.1:
                before = usage(pid)[0]
                for _ in range(20):
                    time.sleep(0.25)
                    memory.append(usage(pid)[1])
                waiting = json.loads(server.ask("/status"))["store"]["blocks_in_journal"]
                busy = usage(pid)[0] - before + waiting
            seconds, size = usage(pid)[0], json.loads(server.ask("/status"))["store"]["bytes"]
            counts = "SELECT count(*) AS n, sum(instruction_count) AS rows FROM transactions"
            total, rows = server.rows(counts)[0].values()
            half = len(memory) // 2
            done.write_text(
                f"{name}: {total:,} transactions, {rows:,} instructions. For each transaction, "
                f"{seconds / total * 1e6:.0f} µs of CPU and {(size or 0) // total} bytes. Peak memory "
                f"{max(memory[:half])} MB in the first half, {max(memory[half:])} MB in the second."
            )
        print(done.read_text(), flush=True)
        yield server


def samples(server: Http, count: int) -> dict[str, list[str]]:
    """Different values for each run, from all over the chain."""
    status = json.loads(server.ask("/status"))
    chain = range(status["first"], status["finalized"])
    slots = ", ".join(map(str, random.Random(1).sample(chain, 2 * count)))
    picked = server.rows(
        f"SELECT signature FROM transactions WHERE slot IN ({slots}) AND tx_index = 7"
    )
    wallets = "SELECT fee_payer FROM transactions GROUP BY 1 HAVING count(*)"
    busiest = "SELECT program_id FROM views.program_activity WHERE program_id LIKE 'Tokenkeg%'"
    found = {
        "signature": picked,
        "rare": server.rows(f"{wallets} BETWEEN 2 AND 5 ORDER BY 1 LIMIT {count}"),
        "active": server.rows(f"{wallets} BETWEEN 100 AND 1000 ORDER BY 1 LIMIT {count}"),
        "busiest": (server.rows(f"{wallets} > 10000 ORDER BY 1") + server.rows(busiest)) * count,
    }
    return {kind: [next(iter(r.values())) for r in rows[:count]] for kind, rows in found.items()}


@contextmanager
def stores(description: str | None) -> Iterator[tuple[Path, dict[str, Http], Http]]:
    """The folder of the Parquet store, the servers that the command line asks for, and the peer."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("slotflow", help="a release build")
    parser.add_argument("folder", type=Path, help="for the stores, which later runs use again")
    parser.add_argument("--rows", type=int, default=20_000_000, help="of instructions, roughly")
    parser.add_argument("--seed", default="1", help="of the simulated chain")
    parser.add_argument("--tenfold", action="store_true", help="also look up in ten times as many")
    parser.add_argument("--through", action="store_true", help="ClickHouse as a store, and as those")
    args = parser.parse_args()

    with ExitStack() as stack:
        servers = {"parquet": stack.enter_context(loaded(args, "parquet"))}
        port = free_port()
        words = ["--path", str(args.folder / "peer"), "--http-port", str(port)]
        words += ["--tcp-port", str(free_port())]
        peer, _ = stack.enter_context(serving([str(CLICKHOUSE), *words], port))
        url = f"url: 'http://127.0.0.1:{port}'"
        if args.through:
            servers["through"] = stack.enter_context(loaded(args, "through", f"clickhouse: {{{url}}}"))
        for name in ["onefold", "tenfold"] if args.tenfold else []:
            own, store = name, TENFOLD
            if args.through:
                own, store = f"through-{name}", f"{TENFOLD}, clickhouse: {{{url}, database: {name}}}"
            servers[name] = stack.enter_context(loaded(args, own, store))
        for server in [*servers.values(), peer]:
            server.connection.close()
        yield args.folder / "parquet" / "slotflow-data", servers, peer


def await_merges(peer: Http) -> None:
    while peer.ask("/", b"SELECT count() FROM system.merges").strip() != b"0":
        time.sleep(0.2)
