//! Keys, rate limits, and what every reply and log line has.

use reqwest::{Method, Response};
use serde_json::{Value, json};
use tokio_tungstenite::connect_async;

use crate::support::views::KEY;
use crate::support::{Folder, Geyser, Server, blocks, eventually};

pub const IDLE: &str = "sources: {main: {url: 'http://127.0.0.1:1'}}\n";
pub const LIMITED: &str = "rate_limit: true\n";

/// The same limit for the first tiers, so that it does not matter how long a request takes.
pub fn tiers(limit: &str) -> Vec<(&str, &str)> {
    ["RATE_LIMIT_COST_50", "RATE_LIMIT_COST_100", "RATE_LIMIT_COST_200", "RATE_LIMIT_COST_500"]
        .map(|name| (name, limit))
        .into()
}

pub fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}

async fn get(server: &Server, path: &str, (name, value): (&str, &str)) -> Response {
    server.request(Method::GET, path).header(name, value).send().await.unwrap()
}

#[tokio::test]
async fn every_route_that_runs_a_query_spends_from_one_budget() {
    let folder = Folder::new();
    let server = folder.run_with(&format!("{IDLE}{LIMITED}{KEY}"), &tiers("8")).await;
    let requests = || {
        let gets = [
            "/api/v1/stats",
            "/views/top_pools",
            "/candles?token=SOL",
            "/chart-data",
            "/tokens/SOL",
        ];
        let posts = [
            ("/graphql", r#"{"query": "{ __typename }"}"#),
            ("/sql", "SELECT 1"),
            ("/api/v1/query", "{}"),
        ];
        let posts = posts.map(|(path, body)| server.post(path, body));
        gets.map(|path| server.request(Method::GET, path)).into_iter().chain(posts)
    };
    for (request, left) in requests().zip((0..8).rev()) {
        // Nobody is listed as a proxy, so this is not believed.
        let response =
            request.header("x-forwarded-for", format!("10.0.0.{left}")).send().await.unwrap();
        assert_ne!(response.status(), 429);
        assert_eq!(header(&response, "x-ratelimit-remaining"), Some(&*left.to_string()));
    }
    for request in requests() {
        let response = request.send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), header(&response, "x-ratelimit-limit")),
            (429, Some("8"))
        );
        assert!(
            chrono::DateTime::parse_from_rfc3339(header(&response, "x-ratelimit-reset").unwrap())
                .is_ok()
        );
        let wait: u64 = header(&response, "retry-after").unwrap().parse().unwrap();
        let reply: Value = response.json().await.unwrap();
        let details = json!({"code": "RATE_LIMIT_EXCEEDED", "complexity": 0.0, "limit": 8, "used": 8, "tier": "cost50", "retryAfter": wait});
        assert_eq!(
            (&reply["error"], &reply["extensions"]),
            (&json!("Too Many Requests"), &details)
        );
        assert!((1..=60).contains(&wait));
    }
    for path in ["/status", "/health", "/metrics", "/views", "/swagger.json"] {
        assert_ne!(server.fetch(path).await.status(), 429, "{path}");
    }
    assert_eq!(
        get(&server, "/api/v1/stats", ("authorization", "Bearer secret")).await.status(),
        200
    );
    assert_eq!(server.metric("rate_limit_hits_total{tier=\"cost50\"}").await, Some(8.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_costlier_query_spends_more_and_a_cached_one_does_not() {
    let (chain, geyser, folder) = (blocks(1, 20, 40), Geyser::start().await, Folder::new());
    let server = folder
        .run_with(
            &format!("{}{LIMITED}", geyser.source()),
            &[
                ("RATE_LIMIT_COST_100", "200"),
                ("RATE_LIMIT_COST_200", "2"),
                ("RATE_LIMIT_COST_500", "2"),
            ],
        )
        .await;
    geyser.finalize(&chain).await;
    server.settle(&chain[19]).await;
    let ask = async |most: usize| {
        let by = "PROTOCOL, PROGRAM_ID, INSTRUCTION_TYPE, HOUR, DATE, DAY_OF_WEEK, WEEK, MONTH";
        let query = format!(
            "{{ transactions(filters: {{accountsCount: {{max: {most}}}}}, groupBy: [{by}]) {{ totalCount }} }}"
        );
        let response =
            server.post("/graphql", json!({"query": query}).to_string()).send().await.unwrap();
        let [limit, left] = ["x-ratelimit-limit", "x-ratelimit-remaining"]
            .map(|it| header(&response, it).unwrap().to_owned());
        format!("{} {limit} {left}", response.status().as_u16())
    };
    assert_eq!([ask(90).await, ask(90).await, ask(91).await], ["200 2 1", "200 200 99", "429 2 0"]);
    assert_eq!(server.fetch("/api/v1/stats").await.status(), 200);
}

#[tokio::test]
async fn a_client_that_leaves_still_pays_for_its_time() {
    let folder = Folder::new();
    let variables =
        [tiers("1"), vec![("RATE_LIMIT_COST_50", "200"), ("RATE_LIMIT_COST_1000", "1")]].concat();
    let server = folder.run_with(&format!("{IDLE}{LIMITED}"), &variables).await;
    let endless = server.post("/sql", "SELECT sum(value % 7) FROM range(1000000000000)");
    assert!(endless.timeout(std::time::Duration::from_secs(2)).send().await.is_err());
    let mut asked = 0;
    eventually("a refusal", async || {
        asked += 1;
        (server.fetch("/api/v1/nothing").await.status() == 429).then_some(())
    })
    .await;
    assert!(asked < 199);
}

#[tokio::test]
async fn only_a_listed_proxy_says_who_the_client_is() {
    let (folder, proxies) = (Folder::new(), "trusted_proxies: [127.0.0.1, 10.1.0.0/16]");
    let server = folder.run_with(&format!("{IDLE}{LIMITED}{proxies}"), &tiers("1")).await;
    for (hops, status) in [
        ("192.0.2.1", 200),
        ("192.0.2.2", 200),
        ("192.0.2.3, 192.0.2.1", 429),
        ("192.0.2.2:5000, 10.1.2.3", 429),
        ("2001:db8::1", 200),
        ("2001:db8::2", 429),
        ("nonsense", 200),
        ("192.0.2.9, other nonsense", 429),
    ] {
        assert_eq!(
            get(&server, "/api/v1/stats", ("x-forwarded-for", hops)).await.status(),
            status,
            "{hops}"
        );
    }
}

#[tokio::test]
async fn api_keys_close_all_but_health() {
    let folder = Folder::new();
    let server = folder.run(&format!("{IDLE}{KEY}api_keys: [one, 'two&2']")).await;
    for path in
        ["/status", "/metrics", "/views", "/api/v1/stats", "/swagger.json", "/status?api_key=one"]
    {
        assert_eq!(server.fetch(path).await.status(), 401, "{path}");
        assert_eq!(get(&server, path, ("x-api-key", "three")).await.status(), 401, "{path}");
    }
    for key in [
        ("x-api-key", "one"),
        ("authorization", "bearer two&2"),
        ("authorization", "Bearer secret"),
    ] {
        assert_eq!(get(&server, "/api/v1/stats", key).await.status(), 200);
    }
    assert_eq!(server.fetch("/health").await.status(), 503);
    assert_eq!(
        server.post("/admin/redecode", "").bearer_auth("one").send().await.unwrap().status(),
        401
    );
    for (path, is_let_in) in
        [("", false), ("health", false), ("?api_key=no", false), ("?api_key=two%262", true)]
    {
        assert_eq!(
            connect_async(format!("ws://{}/{path}", server.address)).await.is_ok(),
            is_let_in,
            "{path}"
        );
    }
    for keys in ["api_keys:", "api_keys: []", "api_keys: ['']"] {
        folder.write("open.yaml", format!("{IDLE}{keys}"));
        assert!(
            folder.refusal(&["run", "open.yaml"]).await.contains("api_keys is empty"),
            "{keys}"
        );
    }
}

#[tokio::test]
async fn queries_are_refused_above_the_memory_threshold() {
    let folder = Folder::new();
    let server = folder
        .run_with(IDLE, &[("MAX_HEAP_MB", "1000"), ("MEMORY_REJECT_THRESHOLD_PERCENT", "1")])
        .await;
    let response = server.fetch("/api/v1/stats").await;
    assert_eq!(response.status(), 429);
    assert_eq!(
        response.json::<Value>().await.unwrap()["extensions"]["code"],
        "MEMORY_LIMIT_EXCEEDED"
    );
    assert_eq!(server.metric("memory_heap_total_bytes").await, Some(1_048_576_000.0));
    assert!(server.metric("memory_heap_used_bytes").await > Some(10_485_760.0));
}

#[tokio::test]
async fn replies_logs_and_metrics_say_what_operators_expect() {
    let folder = Folder::new();
    let server = folder.run_with(IDLE, &[("NODE_ENV", "production")]).await;
    let query = json!({"query": "{ transactions { totalCount } }"}).to_string();
    let response =
        server.post("/graphql", query).header("x-correlation-id", "a \"b\"").send().await.unwrap();
    for (name, value) in [
        ("x-correlation-id", "a \"b\""),
        ("access-control-allow-origin", "*"),
        ("x-content-type-options", "nosniff"),
    ] {
        assert_eq!(header(&response, name), Some(value));
    }
    let status = server.fetch("/status/").await;
    assert_eq!(header(&status, "x-correlation-id").map(str::len), Some(36));
    for path in ["/status/", "/watchlists", "/v2/health", "/v2/get_filters/"] {
        assert_eq!(header(&server.fetch(path).await, "access-control-allow-origin"), None);
    }
    let preflight = server.request(Method::OPTIONS, "/api/v1/query").send().await.unwrap();
    assert_eq!(
        (preflight.status().as_u16(), header(&preflight, "access-control-allow-methods")),
        (204, Some("GET, POST, DELETE"))
    );

    // Its body takes over two seconds to come.
    let mut slow = tokio::net::TcpStream::connect(&server.address).await.unwrap();
    let head =
        "POST /sql HTTP/1.1\r\nHost: a\r\nX-Correlation-ID: late\r\nContent-Length: 8\r\n\r\n";
    for (part, pause) in [(head, 3), ("SELECT 1", 0)] {
        tokio::io::AsyncWriteExt::write_all(&mut slow, part.as_bytes()).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
    }
    let logged = async |id: &str| {
        let lines =
            || server.log().lines().flat_map(serde_json::from_str::<Value>).collect::<Vec<_>>();
        eventually(id, async || lines().into_iter().find(|it| it["span"]["correlation_id"] == id))
            .await["fields"]
            .take()
    };
    assert_eq!(logged("a \"b\"").await["path"], "/graphql");
    let late = logged("late").await;
    assert_eq!([&late["message"], &late["query"]], ["slow query", "SELECT 1"]);

    for name in [
        "graphql_query_duration_seconds_bucket{query=\"transactions\",complexity_tier=\"cost50\"",
        "graphql_query_complexity_score_bucket",
        "graphql_query_estimated_rows_bucket",
        "graphql_query_total{query=\"transactions\",status=\"success\"}",
        "clickhouse_query_duration_seconds_bucket{query_type=\"select\"",
        "cache_misses_total",
        "active_connections",
        "disk_space_available_bytes",
    ] {
        assert!(server.metric(name).await > Some(0.0), "{name}");
    }
}
