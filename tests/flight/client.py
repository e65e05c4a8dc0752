"""Reads a server with pyarrow and ADBC. Each line of input is an expression, whose value it prints."""

import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyarrow
from adbc_driver_flightsql import dbapi
from pyarrow import flight

warnings.filterwarnings("ignore", "Cannot disable autocommit")
url, key = f"grpc://{sys.argv[1]}", "Bearer one"
client = flight.connect(url)
adbc = dbapi.connect(url, db_kwargs={"adbc.flight.sql.authorization_header": key})


def options(commitment="confirmed"):
    headers = [(b"authorization", key.encode()), (b"slotflow-commitment", commitment.encode())]
    return flight.FlightCallOptions(headers=headers)


def get(ticket, commitment="confirmed"):
    ticket = ticket if isinstance(ticket, flight.Ticket) else flight.Ticket(ticket)
    return client.do_get(ticket, options(commitment))


def describe(sql, commitment="confirmed"):
    return client.get_flight_info(flight.FlightDescriptor.for_command(sql), options(commitment))


def in_parallel(info):
    with ThreadPoolExecutor() as threads:
        parts = threads.map(lambda endpoint: get(endpoint.ticket).read_all(), info.endpoints)
        return pyarrow.concat_tables(parts)


def execute(sql, *parameters):
    with adbc.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return cursor.fetch_arrow_table()


def step(reader):
    chunk = reader.read_chunk()
    return json.loads(chunk.app_metadata.to_pybytes()) | {"rows": chunk.data or []}


def plain(value):
    return value.to_pylist() if hasattr(value, "to_pylist") else str(value)


for line in sys.stdin:
    try:
        result = eval(json.loads(line))
    except (pyarrow.ArrowException, dbapi.Error) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(result, default=plain), flush=True)
