//! The life of views from creation to dropping, and reading them.

use serde_json::{Value, json};

use crate::support::views::{KEY, Mirror, refused, sell_sol, sorted};
use crate::support::{Folder, Geyser, Server, blocks, eventually, simulator, spaced};

async fn loaded(keys: &str) -> (Folder, Geyser, Server) {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(1, 8, 60));
    sell_sol(&mut chain[3], 2_000_000_000, 300_000_000);
    folder.write("fees.sql", "\u{feff}-- Fees\r\nSELECT fee_payer, sum(fee) AS total\r\nFROM transactions GROUP BY 1;\r\n");
    let server = folder.run(&format!("{}{KEY}{keys}", geyser.source())).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[7].meta.slot).await;
    (folder, geyser, server)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_built_in_views_and_those_of_the_config_equal_their_sql() {
    let (_folder, _geyser, server) = loaded("views: {fees: fees.sql, fees_by_minute: false}").await;
    let listed = server.get("/views").await["views"].take();
    assert_eq!(listed.as_array().unwrap().len(), 12);
    for view in listed.as_array().unwrap() {
        let (name, sql) = (view["name"].as_str().unwrap(), view["sql"].as_str().unwrap());
        assert!(!server.assert_view(name, sql, "confirmed").await.is_empty(), "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_maintained_is_refused_by_name() {
    let (folder, geyser, server) = loaded("").await;
    for (reason, sql) in refused() {
        let (status, reply) = server.set_view("refused", Some(sql)).await;
        assert!(
            status == 400 && reply["error"].as_str().unwrap().contains(reason),
            "{sql}: {reply}"
        );
    }
    for (name, status) in [("Upper", 400), ("swaps", 400), ("candles", 409)] {
        assert_eq!(server.set_view(name, Some("SELECT slot FROM blocks")).await.0, status);
    }
    assert_eq!(server.listed("refused").await, Value::Null);
    folder.write(
        "bad.yaml",
        format!("{}views: {{bad: SELECT random() FROM blocks}}", geyser.source()),
    );
    let said = folder.command(&["check", "bad.yaml"]).output().await.unwrap().stdout;
    assert!(
        String::from_utf8_lossy(&said)
            .contains("FAILED  views: view bad: a view cannot have random()")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_is_replaced_and_dropped_but_not_from_under_another() {
    let (_folder, _geyser, server) = loaded("").await;
    server.put_view("base", "SELECT slot FROM blocks").await;
    server.put_view("above", "SELECT count(slot) AS n FROM views.base").await;
    assert_eq!(server.rows("SELECT n FROM views.above").await, [json!({"n": 8})]);
    assert_eq!(server.set_view("base", None).await.0, 409);
    assert_eq!(server.set_view("base", Some("SELECT slot FROM transactions")).await.0, 200);
    assert_eq!(
        server.rows("SELECT n FROM views.above").await,
        server.rows("SELECT count(*) AS n FROM transactions").await
    );

    let mut client = server.connect().await;
    client.call("viewSubscribe", json!(["above"])).await;
    assert_eq!(client.next().await["params"]["result"]["type"], "snapshot");
    assert_eq!(
        [server.set_view("above", None).await.0, server.set_view("above", None).await.0],
        [200, 404]
    );
    assert!(client.next().await["params"]["error"].as_str().unwrap().contains("no view named"));
    assert_eq!(server.fetch("/views/above").await.status(), 404);
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_6_a_row_that_fails_or_too_much_memory_stops_only_that_view() {
    let (folder, geyser, mut simulator) =
        (Folder::new(), Geyser::start().await, simulator(1, 200, 0.0));
    let server = folder.run(&format!("{}{KEY}view_memory: 200kB", geyser.source())).await;
    let root = simulator.step().block;
    let slot = root.meta.slot;
    let (dead, winner) =
        (simulator.block(slot + 1, &root.meta), simulator.block(slot + 2, &root.meta));
    let share =
        format!("SELECT sum(100 / (CAST(slot AS BIGINT) - {})) AS share FROM blocks", slot + 1);
    let accounts = "SELECT account, count(*) AS n FROM balances GROUP BY 1";
    // Each of the first rows is soon pushed out, so that the top is sought again.
    let top = "SELECT account, max(slot) AS slot FROM balances GROUP BY 1 ORDER BY slot DESC, account LIMIT 3";
    server.put_view("share", &share).await;
    server.put_view("top", top).await;
    server
        .put_view(
            "large",
            &format!("SELECT a.account FROM ({accounts}) a JOIN ({accounts}) b USING (account)"),
        )
        .await;
    geyser.finalize(std::slice::from_ref(&root)).await;
    geyser.send(dead.contents()).await;
    server.reach("/processed", slot + 1).await;

    let (failed, large) = (server.listed("share").await, server.listed("large").await);
    assert!(
        failed["status"] == "error" && failed["error"].as_str().unwrap().contains("Divide by zero"),
        "{failed}"
    );
    assert!(
        large["status"] == "stopped" && large["error"].as_str().unwrap().contains("view_memory"),
        "{large}"
    );
    for path in ["/views/share?commitment=processed", "/views/large"] {
        assert_eq!(server.fetch(path).await.status(), 422);
    }
    assert_eq!(server.get("/health").await["status"], "degraded");
    server.assert_view("share", &share, "confirmed").await;
    server.assert_view("top", top, "processed").await;
    geyser.finalize(std::slice::from_ref(&winner)).await;
    server.reach("/finalized", slot + 2).await;
    server.assert_view("share", &share, "processed").await;
    server.assert_view("top", top, "processed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_filters_and_orders_give_what_sql_gives() {
    let (_folder, _geyser, server) = loaded("").await;
    let rows = "SELECT version, fee FROM transactions UNION ALL SELECT leader, slot FROM blocks";
    server.put_view("fees", rows).await;
    for (parameters, rest) in [
        ("", ""),
        ("order=-fee,version", "ORDER BY fee DESC, version"),
        (
            "version=0&fee.gt=5000&fee.lte=20000&order=fee",
            "WHERE version = '0' AND fee > 5000 AND fee <= 20000 ORDER BY fee",
        ),
    ] {
        let (mut all, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(after) = cursor {
            let page =
                server.get(&format!("/views/fees?limit=37&cursor={after}&{parameters}")).await;
            all.extend(page["rows"].as_array().unwrap().iter().cloned());
            cursor = page["cursor"].as_str().map(str::to_owned);
        }
        for source in [format!("({rows})"), "views.fees".into()] {
            let expected = server.rows(&format!("SELECT * FROM {source} {rest}")).await;
            assert!(expected.len() > 37, "{parameters}");
            if rest.is_empty() {
                assert_eq!(sorted(all.clone()), sorted(expected))
            } else {
                assert_eq!(all, expected)
            }
        }
    }
    assert_eq!(server.fetch("/views/fees?fee=much").await.status(), 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_a_subscriber_resumes_by_cursor_and_can_follow_a_table() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 4, 40));
    let server = folder.run(&geyser.source()).await;
    let (token, slot) =
        (crate::support::script::text("token"), |at: usize| json!(chain[at].meta.slot));
    let options = |after: &Value| json!({"filter": {"program_id": token}, "after": after});
    let own = format!("SELECT * FROM views.program_activity WHERE program_id = '{token}'");
    let mut mirror = Mirror::new(&server).await;
    let view = mirror.follow("program_activity", options(&Value::Null)).await;
    let table = mirror.follow("swaps", json!({"filter": {"side": "buy"}})).await;
    mirror.reach(table, &Value::Null, &[]).await;
    geyser.finalize(&chain[..2]).await;
    server.reach("/finalized", slot(1)).await;
    let cursor = mirror.reach(view, &slot(1), &server.rows(&own).await).await["cursor"].take();
    mirror
        .reach(
            table,
            &slot(1),
            &sorted(server.rows("SELECT * FROM swaps WHERE side = 'buy'").await),
        )
        .await;
    let before = server.rows(&own).await;

    geyser.finalize(&chain[2..]).await;
    server.reach("/finalized", slot(3)).await;
    let mut client = server.connect().await;
    let id =
        client.call("viewSubscribe", json!(["program_activity", options(&cursor)])).await["result"]
            .take();
    let first = client.next().await["params"]["result"].take();
    assert_eq!(
        (&first["type"], &first["slot"], &first["rows"][0]["diff"]),
        (&json!("changes"), &slot(2), &json!(-1))
    );
    assert_eq!(first["rows"][0]["instructions"], before[0]["instructions"]);
    assert_eq!(client.next().await["params"]["result"]["slot"], slot(3));
    assert_eq!(client.call("viewUnsubscribe", json!([id])).await["result"], true);

    server.kill().await;
    let server = folder.run(&geyser.source()).await;
    for (name, options, kind) in [
        ("program_activity", options(&cursor), "snapshot"),
        ("swaps", json!({"after": cursor}), "gap"),
    ] {
        let mut client = server.connect().await;
        client.call("viewSubscribe", json!([name, options])).await;
        assert_eq!(client.next().await["params"]["result"]["type"], kind);
    }
    eventually("the views to be live", async || {
        (server.listed("candles").await["status"] == "live").then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_5_a_failure_leaves_with_its_window_and_a_huge_key_or_join_stops_nothing() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, spaced(3, 100));
    let mut server = folder.run(&format!("{}{KEY}", geyser.source())).await;
    let first = chain[0].meta.slot;
    let share = format!(
        "SELECT sum(100 / (slot - {first})) AS share FROM blocks WHERE block_time > now() - INTERVAL '30 seconds'"
    );
    server.put_view("share", &share).await;
    let long = "SELECT m, count(*) AS n FROM (SELECT slot, max(repeat(leader, 2000)) AS m FROM blocks GROUP BY 1) GROUP BY 1";
    server.put_view("long", long).await;
    let pairs =
        "SELECT count(*) AS n FROM logs a JOIN logs b USING (slot) JOIN logs c USING (slot)";
    server.put_view("pairs", pairs).await;
    geyser.finalize(&chain[..2]).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    for (name, cause) in
        [("share", "Divide by zero"), ("long", "65 kB"), ("pairs", "pairs at once")]
    {
        let error = async || server.listed(name).await["error"].as_str().map(str::to_owned);
        let error = eventually("the view to fail", error).await;
        assert!(error.contains(cause), "{error}");
    }
    geyser.finalize(&chain[2..]).await;
    server.reach("/finalized", chain[2].meta.slot).await;
    server.assert_view("share", &share, "finalized").await;
    assert!(server.terminate().await.success());

    folder.write("less.yaml", geyser.source() + "store: {drop: {tables: [logs]}}");
    assert!(folder.refusal(&["run", "less.yaml"]).await.contains("take it out of `views.json`"));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_6_a_slow_view_holds_up_nothing_else() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 4, 20));
    let mut server = folder.run(&format!("{}{KEY}", geyser.source())).await;
    let slow = |times: u32| {
        let distance = format!("levenshtein(repeat(leader, {times}), repeat(blockhash, {times}))");
        format!("SELECT {distance} > 0 AS far FROM blocks WHERE slot = {}", chain[0].meta.slot)
    };
    server.put_view("endless", &slow(20_000)).await;
    server.put_view("slow", &slow(120)).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[3].meta.slot).await;

    let endless = server.listed("endless").await;
    assert_eq!((&endless["status"], &endless["lag"]), (&json!("behind"), &json!(4)));
    let sql = server.listed("program_activity").await["sql"].take();
    server.assert_view("program_activity", sql.as_str().unwrap(), "finalized").await;
    assert_eq!(server.set_view("endless", None).await.0, 200);
    eventually("the view to catch up", async || {
        (server.listed("slow").await["status"] == "live").then_some(())
    })
    .await;
    assert_eq!(server.get("/views/slow").await["rows"], json!([{"far": true}]));
    assert!(server.terminate().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_a_view_that_is_replaced_while_it_fills_leaves_nothing_to_the_next() {
    let (_folder, _geyser, server) = loaded("").await;
    let distance = "levenshtein(repeat(leader, 50), repeat(blockhash, 50))";
    let slow =
        format!("SELECT slot, count(*) FILTER (WHERE {distance} > 0) AS n FROM blocks GROUP BY 1");
    let next = "SELECT fee, count(*) AS n FROM transactions GROUP BY 1";
    server.put_view("replaced", &slow).await;
    assert_eq!(server.set_view("replaced", Some(next)).await.0, 200);
    // It begins later and does more, so the first has ended by the time that it is live.
    server.put_view("witness", &slow.replace("50", "60")).await;
    eventually("the witness", async || {
        (server.listed("witness").await["status"] == "live").then_some(())
    })
    .await;
    server.assert_view("replaced", next, "finalized").await;
}
