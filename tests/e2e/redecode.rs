//! Stored history, decoded again with an IDL that came later.

use serde_json::Value;
use slotflow_sources::simulator::SimulatedBlock;

use crate::idls::{idls_in_use, order, shop, shop_file};
use crate::support::script::text;
use crate::support::{
    Backend, ClickHouse, Folder, Geyser, Node, Server, assert_same, blocks, eventually,
};

const KEYS: &str = "idls: [idl]\nadmin_key: secret\n";

fn chain(count: usize, transactions: usize) -> Vec<SimulatedBlock> {
    let mut chain = blocks(3, count, transactions);
    chain.iter_mut().for_each(|block| order("alice", true, &[("tea", 1)]).add_to(block));
    chain
}

/// The rows of a server that had the IDL from the start.
async fn undisturbed(chain: &[SimulatedBlock]) -> Vec<Value> {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    folder.write(&shop_file(), shop().to_string());
    let server = folder.run(&(geyser.source() + KEYS)).await;
    geyser.finalize(chain).await;
    server.reach("/finalized", chain.last().unwrap().meta.slot).await;
    server.all_rows("true").await
}

async fn ask(server: &Server, parameters: &str, key: &str) -> u16 {
    let request = server.post(&format!("/admin/redecode{parameters}"), "").bearer_auth(key);
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_a_running_server_decodes_again_and_no_reader_sees_a_row_twice_or_not_at_all() {
    let chain = chain(9, 12);
    let expected = undisturbed(&chain).await;
    let clickhouse = ClickHouse::new();
    for store in [Backend::Parquet.store(), clickhouse.store(&clickhouse.url)] {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        folder.write("idl/notes.txt", "");
        let mut server = folder.run(&(geyser.source() + &store + KEYS)).await;
        for batch in chain[..6].chunks(2) {
            geyser.finalize(batch).await;
            server.reach("/store/committed", batch[1].meta.slot).await;
        }
        folder.write(&shop_file(), shop().to_string());
        idls_in_use(&server, 1).await;
        assert_eq!(
            [ask(&server, "", "wrong").await, ask(&server, "?from=x", "secret").await],
            [401, 400]
        );

        folder.write("idl/broken.json", "{");
        server.reach("/idls/0/file", "idl/broken.json").await;
        assert_eq!(ask(&server, "", "secret").await, 409);
        for command in ["redecode", "repair"] {
            assert!(folder.refusal(&[command, "config.yaml"]).await.contains("broken.json cannot"));
        }
        std::fs::remove_file(folder.path("idl/broken.json")).unwrap();
        server.reach("/idls/0/error", Value::Null).await;
        assert!(folder.refusal(&["redecode"]).await.contains("--idls"));

        let events = "SELECT name, count(*) AS n FROM events GROUP BY 1";
        server.put_view("names", events).await;
        let middle = format!("?from={}&to={}", chain[2].meta.slot, chain[3].meta.slot);
        assert_eq!(ask(&server, &middle, "secret").await, 202);
        server.reach("/redecode/state", "done").await;
        let ordered = "SELECT slot FROM events WHERE name = 'Ordered' ORDER BY slot";
        assert_eq!(server.lines(ordered).await, [2, 3].map(|at| chain[at].meta.slot.to_string()));

        let counts =
            format!("SELECT count(*) FROM instructions WHERE slot <= {}", chain[5].meta.slot);
        let before = server.lines(&counts).await;
        assert_eq!(ask(&server, "", "secret").await, 202);
        geyser.finalize(&chain[6..]).await;
        eventually("the decoding to end", async || {
            assert_eq!(server.lines(&counts).await, before);
            if store.contains("clickhouse") {
                assert_eq!(clickhouse.query(&counts.replace("FROM ", "FROM DB.")).await, before[0]);
            }
            (server.get("/status").await["redecode"]["state"] == "done").then_some(())
        })
        .await;
        server.reach("/store/committed", chain[8].meta.slot).await;
        assert_same(&server.all_rows("true").await, &expected, "decoded again");
        server.assert_view("names", events, "finalized").await;
        assert!(server.terminate().await.success());
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
        let server = folder.run(&(geyser.source() + &store)).await;
        assert_same(&server.all_rows("true").await, &expected, "after a restart");
        assert_eq!(ask(&server, "", "secret").await, 403);
    }
    assert_eq!(clickhouse.query("SELECT count() FROM DB.events WHERE name = 'Ordered'").await, "9");
    let hidden = "SELECT (SELECT count() FROM DB.swaps_attempts) - (SELECT count() FROM DB.swaps)";
    eventually("the old rows to go", async || {
        (clickhouse.query(hidden).await == "0").then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_decodes_a_store_of_several_reads_that_was_topped_up() {
    let chain = chain(5, 1000);
    let sums = "SELECT (SELECT count(name) || ' ' || sum(octet_length(args)) || ' ' || sum(compute_units) FROM instructions) AS a,
        (SELECT count(*) FROM events) AS b, (SELECT sum(amount) FROM transfers) AS c, (SELECT sum(amount_in) FROM swaps) AS d";
    let node = Node::start(&chain).await;
    let source = format!(
        "sources:\n{}",
        node.source(&format!("start: {}, token_lookups: false", chain[0].meta.slot))
    );
    let fill = async |folder: &Folder, config: String| {
        let mut server = folder.run(&(source.clone() + &config)).await;
        server.ready().await;
        let sums = server.lines(sums).await;
        assert!(server.terminate().await.success());
        sums
    };
    let folder = Folder::new();
    folder.write(&shop_file(), shop().to_string());
    let expected = fill(&folder, KEYS.into()).await;
    for backend in Backend::BOTH {
        let (folder, store) = (Folder::new(), backend.store());
        fill(&folder, format!("{store}  keep: {{programs: [{}]}}\n", text("shop"))).await;
        assert_ne!(fill(&folder, store.clone()).await, expected);
        folder.write("config.yaml", format!("{source}{store}{KEYS}"));
        folder.write("idl/broken.json", "");
        assert!(
            folder
                .refusal(&["redecode", "config.yaml"])
                .await
                .contains("nothing was changed: the IDL idl/broken.json")
        );
        std::fs::remove_file(folder.path("idl/broken.json")).unwrap();
        folder.write(&shop_file(), shop().to_string());
        assert!(folder.output(&["redecode", "config.yaml"]).await.starts_with("decoded "));
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
        assert_eq!(fill(&folder, store).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_made_from_a_table_that_is_not_kept_stays_as_it_is() {
    let chain = chain(2, 20);
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let config = geyser.source()
            + &backend.store()
            + "  drop: {tables: [logs, token_balances]}\n"
            + KEYS;
        folder.write("idl/notes.txt", "");
        let mut server = folder.run(&config).await;
        geyser.finalize(&chain).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        let kept = async |server: &Server| {
            let mut rows = server.rows("SELECT error, compute_units FROM instructions ORDER BY slot, tx_index, ordinal").await;
            for table in ["events", "transfers", "swaps", "tokens"] {
                rows.extend(server.rows(&format!("SELECT * FROM {table} ORDER BY 1, 3, 4")).await);
            }
            rows
        };
        let before = kept(&server).await;
        assert!(
            folder.refusal(&["redecode", "config.yaml"]).await.contains("POST /admin/redecode")
        );
        assert!(server.terminate().await.success());
        folder.write(&shop_file(), shop().to_string());
        let said = folder.output(&["redecode", "config.yaml"]).await;
        assert!(
            said.starts_with("decoded 2 blocks again, with 1 IDL file\n`events` is as it was"),
            "{said}"
        );
        let server = folder.run(&config).await;
        assert_same(&kept(&server).await, &before, "the other tables");
        assert_eq!(
            server.lines("SELECT count(*) FROM instructions WHERE name = 'place_order'").await,
            ["2"]
        );
    }
}
