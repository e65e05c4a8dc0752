"""What the benchmarks against ClickHouse share: running the servers, and giving the peer its rows."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, BinaryIO

CLICKHOUSE = Path(__file__).parent.parent / "tools" / "clickhouse-server"
INSTRUCTIONS_IN_A_BLOCK = 2750
# The peer's tables: ordered as the chain is, with bloom filters, and LZ4 for speed.
PEER = {
    "transactions": ("slot, tx_index", ["signature", "fee_payer"]),
    "instructions": ("slot, tx_index, ordinal", ["signature", "accounts"]),
    "balances": ("slot, tx_index, account_index", ["account"]),
}


class Http:
    def __init__(self, port: int, pid: int) -> None:
        self.pid = pid
        self.connection = HTTPConnection("127.0.0.1", port, blocksize=1 << 20)

    def ask(self, path: str, body: bytes | BinaryIO | None = None) -> bytes:
        self.connection.request("POST" if body else "GET", path, body)
        response = self.connection.getresponse()
        reply = response.read()
        if response.status >= 300:
            raise SystemExit(reply.decode())
        return reply

    def rows(self, sql: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = json.loads(self.ask("/sql", sql.encode()))["rows"]
        return rows

    def time(self, path: str, sql: str) -> tuple[float, Any]:
        start = time.perf_counter()
        reply = self.ask(path, sql.encode())
        return (time.perf_counter() - start) * 1000, json.loads(reply)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(words: list[str], port: int) -> Iterator[tuple[Http, int]]:
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield Http(port, process.pid), process.pid
    finally:
        process.terminate()
        process.wait()


def usage(pid: int) -> tuple[float, int]:
    """Seconds of CPU so far, and megabytes in memory now."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") // 1_000_000


def load_peer(peer: Http, own: Http, store: Path) -> None:
    if peer.ask("/", b"EXISTS TABLE loaded").strip() == b"1":
        return
    for table, (key, indexed) in PEER.items():
        load_table(peer, own, store, table, key, indexed)
    peer.ask("/", b"CREATE TABLE loaded (x UInt8) ENGINE = MergeTree ORDER BY x")


def load_table(
    peer: Http, own: Http, store: Path, table: str, key: str, indexed: list[str]
) -> None:
    columns = []
    own.connection.close()
    for column in own.rows(f"DESCRIBE {table}"):
        name, kind = column["column_name"], column["data_type"]
        for ours, theirs in [("Utf8View", "String"), ("Utf8", "String"), ("Binary", "String")]:
            kind = kind.replace(ours, theirs)
        kind = "String" if kind.startswith("Dictionary") else kind
        kind = "DateTime('UTC')" if name == "block_time" else kind.replace("List", "Array")
        kind = "LowCardinality(String)" if name in ("program_id", "version") else kind
        columns.append(f"`{name}` {kind}")
    columns += [f"INDEX by_{name} {name} TYPE bloom_filter GRANULARITY 1" for name in indexed]
    create = f"CREATE OR REPLACE TABLE {table} ({', '.join(columns)}) ENGINE = MergeTree"
    peer.ask("/", f"{create} ORDER BY ({key})".encode())
    for segment in json.loads((store / "manifest.json").read_text())["segments"]:
        with (store / segment["files"][table]["path"]).open("rb") as file:
            peer.ask(f"/?async_insert=0&query=INSERT+INTO+{table}+FORMAT+Parquet", file)
    peer.ask("/", f"OPTIMIZE TABLE {table} FINAL".encode())


def notifications(port: int, calls: list[tuple[str, Any]]) -> Iterator[tuple[float, Any]]:
    """Each payload, with when it came."""
    with socket.create_connection(("127.0.0.1", port)) as client, client.makefile("rb") as frames:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a"
        client.sendall(f"GET / HTTP/1.1\r\nHost: a\r\n{upgrade}\r\n\r\n".encode())
        while frames.readline().strip():
            pass
        for method, params in calls:
            call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
            client.sendall(b"\x81\xfe" + len(call).to_bytes(2) + bytes(4) + call.encode())
        while True:
            size = frames.read(2)[1]
            size = size if size < 126 else int.from_bytes(frames.read(2 if size == 126 else 8))
            came, message = time.perf_counter(), json.loads(frames.read(size))
            if "params" in message:
                yield came, message["params"]["result"]
