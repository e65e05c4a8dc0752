//! Arrow Flight and Flight SQL, through pyarrow and the ADBC driver.

use std::process::Stdio;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::access::{IDLE, LIMITED, tiers};
use crate::support::actions::list;
use crate::support::exports::endless;
use crate::support::{
    Backend, Folder, Geyser, PATIENCE, Server, assert_same, blocks, simulator, spaced,
};

const CALLS: &str =
    "SELECT slot, tx_index, ordinal, program_id, accounts FROM instructions WHERE ordinal < 2";

struct Python(Child, Lines<BufReader<ChildStdout>>);

fn python(script: &str, server: &Server) -> Command {
    let mut command = Command::new(
        std::env::var("SLOTFLOW_TEST_PYTHON")
            .expect("this test needs pyarrow: run it with tests/run"),
    );
    command
        .arg(format!("{}/{script}", env!("CARGO_MANIFEST_DIR")))
        .arg(&server.address)
        .kill_on_drop(true);
    command
}

impl Python {
    fn start(server: &Server) -> Self {
        let mut command = python("tests/flight/client.py", server);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    async fn eval(&mut self, expression: &str) -> Value {
        let line = format!("{}\n", json!(expression));
        self.0.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        serde_json::from_str(
            &timeout(PATIENCE, self.1.next_line()).await.unwrap().unwrap().unwrap(),
        )
        .unwrap()
    }

    async fn assert_refused(&mut self, expression: &str, reason: &str) {
        let result = self.eval(expression).await;
        assert!(
            result["error"].as_str().is_some_and(|it| it.contains(reason)),
            "{expression}: {result}"
        );
    }
}

fn in_order(rows: &Value) -> Vec<Value> {
    assert!(rows.is_array(), "{rows}");
    list(rows).iter().cloned().sorted_by_key(Value::to_string).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_parts_of_a_read_are_of_one_slot_or_are_refused() {
    let chain = spaced(8, 700);
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        let mut python = Python::start(&server);
        geyser.finalize(&[&chain[..2], &chain[3..5]].concat()).await;
        server.reach("/store/committed", chain[4].meta.slot).await;
        python.eval(&format!("(with_gap := describe({CALLS:?}))")).await;
        geyser.finalize(&chain[2..3]).await;
        server.reach("/gaps", json!([])).await;
        python.assert_refused("in_parallel(with_gap)", "begin again").await;

        let dead = simulator(2, 5, 0.0).block(chain[4].meta.slot + 1, &chain[4].meta);
        geyser.send(dead.contents()).await;
        server.reach("/processed", dead.meta.slot).await;
        let expected = in_order(&server.sql("confirmed", CALLS).await["rows"]);
        python.eval(&format!("(on_fork := describe({CALLS:?}, 'processed'))")).await;
        let parts = format!(
            "len((info := describe({CALLS:?})).endpoints), int(info.schema.metadata[b'slotflow-slot'])"
        );
        assert_eq!(python.eval(&parts).await, json!([3, chain[4].meta.slot]));
        let later = format!("SELECT slot FROM blocks WHERE slot > {}", chain[4].meta.slot);
        python.eval(&format!("(none_yet := describe({later:?}))")).await;
        geyser.finalize(&chain[5..]).await;
        server.reach("/finalized", chain[7].meta.slot).await;
        assert_same(&in_order(&python.eval("in_parallel(info)").await), &expected, "pinned");
        python.assert_refused("in_parallel(on_fork)", "begin again").await;
        assert_eq!(python.eval("in_parallel(none_yet)").await, json!([]));
        assert_eq!(python.eval("len(describe('SELECT now() FROM blocks').endpoints)").await, 1);

        let expected = in_order(&server.sql("confirmed", CALLS).await["rows"]);
        let frame = python.eval(&format!("len(get({CALLS:?}).read_pandas())")).await;
        assert_eq!(frame, expected.len());
        assert_same(
            &in_order(&python.eval(&format!("execute({CALLS:?})")).await),
            &expected,
            "by ADBC",
        );
        for sql in [
            "SELECT count(*) AS n FROM blocks",
            "SELECT slot FROM blocks ORDER BY slot DESC LIMIT 3",
            "SELECT slot FROM blocks WHERE slot = (SELECT max(slot) FROM blocks)",
        ] {
            assert_eq!(
                python.eval(&format!("in_parallel(describe({sql:?}))")).await,
                json!(server.rows(sql).await)
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_and_views_are_listed_read_whole_and_queried_with_parameters() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 3, 10));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.settle(&chain[2]).await;
    let mut python = Python::start(&server);
    let sizes = "{b'.'.join(it.descriptor.path).decode(): [len(rows := in_parallel(it)), rows.schema == it.schema] for it in client.list_flights()}";
    let sizes = python.eval(sizes).await;
    assert_eq!(sizes.as_object().unwrap().len(), 12 + 3 + 12, "{sizes}");
    for (name, size) in sizes.as_object().unwrap() {
        assert_eq!(
            *size,
            json!([server.rows(&format!("SELECT count(*) AS n FROM {name}")).await[0]["n"], true]),
            "{name}"
        );
    }
    let many =
        python.eval("sum(len(chunk.data) for chunk in get('SELECT * FROM range(1000000)'))").await;
    assert_eq!(many, 1_000_000, "more than HTTP gives");

    let objects = "{schema['db_schema_name']: len(schema['db_schema_tables']) for schema in adbc.adbc_get_objects().read_all().to_pylist()[0]['catalog_db_schemas']}";
    assert_eq!(python.eval(objects).await, json!({"public": 15, "views": 12}));
    let facts = "adbc.adbc_get_info()['vendor_name'], adbc.adbc_get_table_types(), adbc.adbc_get_table_schema('blocks').names[0]";
    assert_eq!(python.eval(facts).await, json!(["slotflow", ["TABLE", "VIEW"], "slot"]));
    let slot = chain[1].meta.slot;
    for sql in [
        "SELECT slot, $2 AS text FROM blocks WHERE slot = $1",
        "SELECT slot, text FROM (SELECT slot FROM blocks WHERE slot = ?), (SELECT ? AS text)",
    ] {
        let rows = python.eval(&format!(r#"execute({sql:?}, {slot}, "' OR 1=1 --\\")"#)).await;
        assert_eq!(rows, json!([{"slot": slot, "text": "' OR 1=1 --\\"}]));
    }
    let page =
        python.eval("execute('SELECT * FROM range(9) ORDER BY 1 OFFSET ? LIMIT ?', 5, 1)").await;
    assert_eq!(page, json!([{"value": 5}]));
    for (expression, reason) in [
        ("execute('SELECT $1 = $1', 'a' * 600_000)", "over 1 MiB"),
        ("execute('SELECT $1', [1])", "cannot be a List"),
        ("execute('SELECT $1 * $1', 2 ** 62)", "out of range"),
        ("execute('SELECT $1 + $2', 1)", "no value for the parameter $2"),
        ("execute('DROP TABLE blocks')", "DDL not supported"),
        ("get('SELECT nothing FROM blocks')", "nothing"),
        ("get('SELECT 1 / (500000 - value) FROM range(1000000)').read_all()", "ivide by zero"),
        ("get('SELECT 1', 'soon')", "slotflow-commitment"),
    ] {
        python.assert_refused(expression, reason).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tail_resumes_by_its_cursor_and_takes_back_a_dead_fork() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, spaced(3, 2));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain[..1]).await;
    server.settle(&chain[0]).await;
    let mut python = Python::start(&server);
    let open = |name: &str, after: &Value| {
        let ticket = json!({"tail": name, "after": after}).to_string();
        format!("step(tail := get({ticket:?}, 'processed'))")
    };
    let snapshot = python.eval(&open("views.program_activity", &Value::Null)).await;
    assert_eq!(
        list(&snapshot["rows"]).len(),
        server.rows("SELECT * FROM views.program_activity").await.len()
    );
    assert_eq!((&snapshot["type"], &snapshot["rows"][0]["diff"]), (&json!("snapshot"), &json!(1)));

    let start = python.eval(&open("blocks", &Value::Null)).await;
    let dead = simulator(2, 5, 0.0).block(chain[0].meta.slot + 1, &chain[0].meta);
    geyser.send(dead.contents()).await;
    let first = python.eval("step(tail)").await;
    geyser
        .send([chain[1].contents(), vec![chain[1].status(SlotStatus::SlotConfirmed)]].concat())
        .await;
    server.reach("/confirmed", chain[1].meta.slot).await;
    let steps = [
        start,
        first.clone(),
        python.eval(&open("blocks", &first["cursor"])).await,
        python.eval("step(tail)").await,
    ];
    let rows = steps
        .iter()
        .flat_map(|step| list(&step["rows"]))
        .map(|row| json!([row["slot"], row["diff"]]));
    assert_eq!(
        json!(rows.collect_vec()),
        json!([[dead.meta.slot, 1], [dead.meta.slot, -1], [chain[1].meta.slot, 1]])
    );

    let mut steps = vec![python.eval(&open("views.program_activity", &snapshot["cursor"])).await];
    while steps[steps.len() - 1]["slot"] != chain[1].meta.slot {
        steps.push(python.eval("step(tail)").await);
    }
    assert!(steps.iter().all(|step| step["type"] == "changes"));
    let rows = steps.iter().chain([&snapshot]).flat_map(|step| list(&step["rows"]));
    let calls =
        rows.map(|row| row["diff"].as_i64().unwrap() * row["instructions"].as_i64().unwrap());
    let all = server.sql("processed", "SELECT count(*) AS n FROM instructions").await;
    assert_eq!(all["rows"][0]["n"], calls.sum::<i64>());
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_6_an_endless_result_is_worked_out_no_faster_than_it_is_read() {
    let folder = Folder::new();
    let server = folder.run(IDLE).await;
    let (mut python, sql) = (Python::start(&server), endless("x.n AS a, y.n AS b"));
    assert_eq!(
        python.eval(&format!("(rows := get({sql:?})).read_chunk().data.num_columns")).await,
        2
    );
    let memory = async || server.metric("memory_heap_used_bytes").await.unwrap();
    let before = memory().await;
    for _ in 0..3 {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(python.eval("rows.read_chunk().data.num_columns").await, 2);
    }
    assert!(memory().await - before < 100e6);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_and_rate_limits_hold() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server =
        folder.run_with(&format!("{}{LIMITED}api_keys: [one]", geyser.source()), &tiers("4")).await;
    let mut python = Python::start(&server);
    python.assert_refused("client.do_get(flight.Ticket('SELECT 1'))", "needs a key").await;
    assert_eq!(python.eval("get('SELECT 1 AS n').read_all()").await, json!([{"n": 1}]));
    python
        .assert_refused(
            "[get('SELECT 1').read_all() for _ in range(4)]",
            "4 such requests a minute",
        )
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_trains_a_model() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 10, 40));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.settle(&chain[9]).await;
    let output = python("examples/train.py", &server).output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    let count = chain.iter().map(|block| block.transactions.len()).sum::<usize>();
    let score: f64 =
        said.trim().rsplit(' ').next().unwrap().parse().unwrap_or_else(|_| panic!("{said}"));
    assert!(said.starts_with(&format!("{count} transactions")) && score > 0.3, "{said}");
}
