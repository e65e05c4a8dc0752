//! Candles, against a plain walk over single swaps.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::script::text;
use crate::support::views::{Mirror, sell_sol, sorted};
use crate::support::{Folder, Geyser, Node, Server, Spoiled, simulator, spaced};

/// Open, high, low, close, volume, quote volume, trades and unpriced trades, by time.
type Candles = BTreeMap<i64, [Option<f64>; 8]>;

const COLUMNS: [&str; 8] =
    ["open", "high", "low", "close", "volume", "quote_volume", "trades", "unpriced_trades"];

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| value.as_str().unwrap().parse().unwrap())
}

/// The candles of the swaps whose `column` is `address`: a token's in USD, and a pool's in its quote.
fn model(swaps: &[Value], column: &str, address: &Value, interval: i64) -> Candles {
    let is_dollar =
        |mint: &Value| *mint == text("USDC") || mint.as_str().unwrap().starts_with("Es9vMFrz");
    let whole = |swap: &Value, side: &str| {
        number(&swap[format!("{side}_amount")])
            / 10f64.powf(number(&swap[format!("{side}_decimals")]))
    };
    let mut sol = BTreeMap::<i64, (f64, f64)>::new();
    for swap in swaps.iter().filter(|it| {
        it["base_mint"] == text("SOL") && is_dollar(&it["quote_mint"]) && whole(it, "base") >= 0.001
    }) {
        let sums = sol.entry(swap["time"].as_i64().unwrap()).or_default();
        *sums = (sums.0 + whole(swap, "quote"), sums.1 + whole(swap, "base"));
    }
    let mut candles = Candles::new();
    for swap in swaps.iter().filter(|swap| swap[column] == *address) {
        let (time, is_in_sol) = (swap["time"].as_i64().unwrap(), swap["quote_mint"] == text("SOL"));
        let rate = match column == "pool" || is_dollar(&swap["quote_mint"]) {
            true => Some(1.0),
            false => sol
                .range(time - 300..=time)
                .next_back()
                .filter(|_| is_in_sol)
                .map(|(_, sums)| sums.0 / sums.1),
        };
        let [open, high, low, close, sums @ ..] =
            candles.entry(time - time % interval).or_default();
        let more = [
            whole(swap, "base"),
            whole(swap, "quote") * rate.unwrap_or(0.0),
            1.0,
            f64::from(u8::from(rate.is_none())),
        ];
        sums.iter_mut().zip(more).for_each(|(sum, more)| *sum.get_or_insert(0.0) += more);
        if let Some(rate) =
            rate.filter(|_| number(&swap["quote_amount"]) >= if is_in_sol { 1e6 } else { 1e5 })
        {
            let price = whole(swap, "quote") / whole(swap, "base") * rate;
            (*open, *close) = (open.or(Some(price)), Some(price));
            (*high, *low) =
                (Some(high.unwrap_or(price).max(price)), Some(low.unwrap_or(price).min(price)));
        }
    }
    candles
}

/// All pages.
async fn candles(server: &Server, parameters: &str) -> Vec<Value> {
    let (mut all, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(after) = cursor {
        let page = server.get(&format!("/candles?{parameters}{after}")).await;
        all.extend(page["rows"].as_array().unwrap_or_else(|| panic!("{page}")).iter().cloned());
        cursor = page["cursor"].as_str().map(|cursor| format!("&cursor={cursor}"));
    }
    all
}

/// Checks every pool and token. Returns how many of their candles had prices.
pub async fn assert_candles(server: &Server, interval: i64) -> usize {
    let sql = "SELECT *, to_unixtime(block_time) AS time FROM swaps WHERE price IS NOT NULL ORDER BY slot, tx_index, swap_index";
    let (swaps, mut priced) = (server.rows(sql).await, 0);
    for (column, parameter) in [("pool", "pool"), ("base_mint", "token")] {
        for market in server
            .rows(&format!("SELECT DISTINCT {column} AS a FROM swaps WHERE price IS NOT NULL"))
            .await
        {
            let expected = model(&swaps, column, &market["a"], interval);
            let actual = candles(
                server,
                &format!("{parameter}={}&interval={interval}s", market["a"].as_str().unwrap()),
            )
            .await;
            assert_eq!(actual.len(), expected.len(), "{market}");
            for (candle, (time, values)) in actual.iter().zip(expected) {
                let start = arrow::temporal_conversions::timestamp_s_to_datetime(time).unwrap();
                assert_eq!(candle["time"], format!("{start:?}Z"));
                for (name, value) in COLUMNS.into_iter().zip(values) {
                    let is_near =
                        candle[name].as_f64().zip(value).map(|(a, b)| (a - b).abs() <= 1e-9 * b);
                    assert!(
                        is_near.unwrap_or(candle[name] == json!(value)),
                        "{market}: {name} of {candle} should be {value:?}"
                    );
                }
                priced += usize::from(values[0].is_some());
            }
        }
    }
    priced
}

/// A block every `step` slots, of which there are 5 in a second.
async fn loaded(count: usize, step: u64, keys: &str) -> (Folder, Geyser, Server) {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, spaced(count, step));
    // SOL has a price in runs of blocks, between which that goes stale. The dust is far off it.
    for (block, number) in chain.iter_mut().zip(0..).filter(|(_, number)| number % 10 / 4 == 1) {
        sell_sol(block, 2_000_000_000, 300_000_000 + number * 1_000_000);
        sell_sol(block, 1_000_000_000, 140_000_000);
        sell_sol(block, 10, 9);
    }
    let server = folder.run(&(geyser.source() + keys)).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[count - 1].meta.slot).await;
    (folder, geyser, server)
}

#[tokio::test(flavor = "multi_thread")]
async fn candles_equal_a_walk_over_the_swaps_in_any_order_and_with_any_filling() {
    let (_folder, _geyser, server) = loaded(40, 400, "").await;
    assert!(assert_candles(&server, 1).await > assert_candles(&server, 600).await);

    let all = candles(&server, "token=sol&interval=1m").await;
    assert!(all.len() > 3, "{all:?}");
    for fill in ["none", "null", "previous"] {
        let whole = candles(&server, &format!("token=SOL&fill={fill}")).await;
        assert_eq!(candles(&server, &format!("token=SOL&fill={fill}&limit=2")).await, whole);
        let mut back = candles(&server, &format!("token=SOL&fill={fill}&limit=3&order=desc")).await;
        back.reverse();
        assert_eq!(back, whole);
        assert_eq!(whole.len() > all.len(), fill != "none");
        for pair in whole.windows(2).filter(|pair| pair[1]["trades"] == 0) {
            assert_eq!(
                &pair[1]["high"],
                if fill == "previous" { &pair[0]["close"] } else { &Value::Null }
            );
        }
    }
    let time = |at: usize| all[at]["time"].as_str().unwrap();
    assert_eq!(
        candles(&server, &format!("token=SOL&from={}&to={}", time(1), time(3))).await,
        all[1..3]
    );
    for (parameters, status) in
        [("token=SOL&interval=0s", 400), ("interval=1m", 400), ("token=NOPE", 404), ("pool=x", 404)]
    {
        assert_eq!(server.fetch(&format!("/candles?{parameters}")).await.status(), status);
    }
    let token = server.get("/tokens/SOL").await["token"].take();
    let volume: f64 = all.iter().map(|candle| number(&candle["quote_volume"])).sum();
    assert!(
        token["symbol"] == "SOL" && (number(&token["volume_usd"]) / volume - 1.0).abs() < 1e-9,
        "{token}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn chart_data_aggregates_its_hours_and_has_the_usual_errors() {
    // SOL is traded for dollars on another DEX.
    let keys = format!("store: {{keep: {{programs: [{}]}}}}", text("pump"));
    let (_folder, _geyser, server) = loaded(30, 9000, &keys).await;
    let hours = candles(&server, "token=SOL&interval=1h&fill=null").await;
    let chart = server.get("/chart-data?token_symbol=sol&time_unit_in_hours=3").await;
    let names: Vec<_> = chart.as_array().unwrap().iter().map(|series| &series[0][1]).collect();
    assert_eq!(names, ["open", "close", "high", "low", "priceUSD"]);
    assert!(chart[2].as_array().unwrap().len() > 2);
    for (point, hours) in chart[2].as_array().unwrap().iter().zip(hours.chunks(3)) {
        let high = hours.iter().filter_map(|hour| hour["high"].as_f64()).fold(0.0, f64::max);
        assert_eq!(
            *point,
            json!([hours[0]["time"].as_str().unwrap().trim_end_matches('Z'), "high", high])
        );
    }
    let both = "Both `token_symbol` and `time_unit_in_hours` query params are required.";
    for (parameters, status, error) in [
        (
            "token_symbol=sol&time_unit_in_hours=0.5",
            400,
            "`time_unit_in_hours` must be an integer.",
        ),
        (
            "token_symbol=sol&time_unit_in_hours=-1",
            400,
            "`time_unit_in_hours` must be greater than 0.",
        ),
        ("token_symbol=&time_unit_in_hours=1", 400, both),
        ("token_symbol=sol", 400, both),
        ("token_symbol=eth&time_unit_in_hours=1", 404, "ETH is not currently tracked!"),
    ] {
        let response = server.fetch(&format!("/chart-data?{parameters}")).await;
        assert_eq!(
            (response.status().as_u16(), response.json().await.unwrap()),
            (status, json!({"error": error}))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_candles_and_their_subscribers_follow_forks_and_late_blocks() {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, spaced(6, 20));
    let mut dead = simulator(2, 5, 0.0).block(chain[4].meta.slot + 1, &chain[4].meta);
    sell_sol(&mut dead, 1_000_000_000, 900_000_000);
    for (block, number) in chain.iter_mut().zip(0..) {
        sell_sol(block, 2_000_000_000, 300_000_000 + number * 1_000_000);
    }
    let node = Node::start(&chain[..2]).await;
    node.spoil(|_, _| Some(Spoiled::Http(429, "retry-after: 1\r\n")));
    let late = node.source(&format!("start: {}, end: {}", chain[0].meta.slot, chain[1].meta.slot));
    let server = folder.run(&(geyser.source() + &late)).await;
    let mut mirror = Mirror::new(&server).await;
    let chart = json!({"token": "SOL", "interval": "10s", "limit": 3});
    let id = mirror.follow("candles", json!({"commitment": "processed", "chart": chart})).await;
    mirror.reach(id, &Value::Null, &[]).await;
    let mut highest = async |slot: u64| {
        server.reach("/processed", slot).await;
        let path = "/candles?token=SOL&interval=10s&limit=3&order=desc&commitment=processed";
        let rows = sorted(serde_json::from_value(server.get(path).await["rows"].take()).unwrap());
        mirror.reach(id, &json!(slot), &rows).await;
        assert!(assert_candles(&server, 10).await > 0);
        rows.iter().map(|row| number(&row["high"])).fold(0.0, f64::max)
    };

    geyser.finalize(&chain[2..5]).await;
    server.reach("/finalized", chain[4].meta.slot).await;
    assert_eq!(highest(chain[4].meta.slot).await, 152.0);
    geyser.send(dead.contents()).await;
    assert_eq!(highest(dead.meta.slot).await, 900.0);
    node.spoil(|_, _| None);
    server.reach("/first", chain[0].meta.slot).await;
    server.reach("/gaps", json!([])).await;
    geyser.finalize(&chain[5..]).await;
    server.reach("/finalized", chain[5].meta.slot).await;
    assert_eq!(highest(chain[5].meta.slot).await, 152.5);
    let refusal =
        mirror.client.call("viewSubscribe", json!(["candles", {"chart": {"to": 1}}])).await;
    assert!(refusal["error"]["data"].as_str().unwrap().contains("unknown parameter"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_remembered_candles_take_the_swaps_that_a_wider_filter_adds() {
    let keys = format!("store: {{keep: {{programs: [{}]}}}}", text("pump"));
    let (folder, geyser, mut server) = loaded(4, 20, &keys).await;
    assert!(server.terminate().await.success());
    let node = Node::start(&spaced(4, 20)).await;
    node.spoil(|_, _| Some(Spoiled::Http(429, "retry-after: 1\r\n")));
    let server = folder.run(&(geyser.source() + &node.source(""))).await;
    let count = "SELECT count(*) AS n FROM swaps";
    let before = server.rows(count).await;
    assert_candles(&server, 10).await;
    node.spoil(|_, _| None);
    server.reach("/gaps", json!([])).await;
    assert_ne!(server.rows(count).await, before);
    assert_candles(&server, 10).await;
}
