//! An export's life: its turn, its links, its limits, restarts and replicas.

use reqwest::Method;
use serde_json::{Value, json};

use crate::access::{IDLE, LIMITED, header, tiers};
use crate::support::exports::{MILLION, endless, job_path};
use crate::support::{Folder, Geyser, OwnClickHouse, Redis, Server, blocks, eventually};

fn small() -> Value {
    json!({"sql": "SELECT 1 AS one"})
}

fn long() -> Value {
    json!({"sql": endless("max(x.n | y.n)")})
}

async fn reach(server: &Server, job: &Value, status: &str) {
    let check = async || (server.get(&job_path(job)).await["status"] == status).then_some(());
    eventually(&format!("an export to be {status}"), check).await
}

async fn cancel(server: &Server, job: &Value) -> Value {
    server.request(Method::DELETE, &job_path(job)).send().await.unwrap().json().await.unwrap()
}

async fn status_of(server: &Server, link: &Value) -> u16 {
    server.fetch(link.as_str().unwrap()).await.status().as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_needs_no_key_takes_ranges_and_cannot_be_changed_or_outlast_its_file() {
    let folder = Folder::new();
    let mut server = folder.run(IDLE).await;
    let (export, other) = (server.export(small()).await, server.export(small()).await);
    let (id, link) =
        (export.job["id"].as_str().unwrap(), export.job["downloadUrl"].as_str().unwrap());
    assert!(!format!("{}{}", export.job, export.manifest).contains("slotflow-data"));
    let query = "query ($id: ID!) { exportJob(id: $id) { status rowCount downloadUrl filePath } }";
    assert_eq!(
        server.graphql(query, json!({"id": id})).await.1["data"]["exportJob"],
        json!({"status": "COMPLETED", "rowCount": "1", "downloadUrl": link, "filePath": "export.parquet"})
    );
    assert_eq!(server.metric("export_jobs_total{status=\"completed\"}").await, Some(2.0));
    assert_eq!(cancel(&server, &other.job).await["status"], "CANCELLED");
    assert_eq!(status_of(&server, &other.job["downloadUrl"]).await, 410);

    server.terminate().await;
    let mut server = folder.run(&format!("{IDLE}api_keys: secret\n")).await;
    assert_eq!(server.fetch(&job_path(&export.job)).await.status(), 401);
    let size = export.bytes.len();
    for (range, part) in [("2-5", 2..6), ("-8", size - 8..size), ("9-999999", 9..size)] {
        let request = server.request(Method::GET, link).header("range", format!("bytes={range}"));
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 206);
        assert_eq!(response.bytes().await.unwrap(), export.bytes[part]);
    }
    let head = server.request(Method::HEAD, link).send().await.unwrap();
    assert_eq!(header(&head, "content-length"), Some(&*size.to_string()));
    for changed in [
        link.split('?').next().unwrap().into(),
        link.replace("expires=", "expires=1"),
        link.replace("export.parquet", "job.json"),
        link.replace(id, other.job["id"].as_str().unwrap()),
        link[..link.len() - 2].into(),
    ] {
        assert_eq!(server.fetch(&changed).await.status(), 403, "{changed}");
    }

    server.terminate().await;
    let server = folder.run(&format!("{IDLE}exports: {{expiry: 4s, secret: new}}\n")).await;
    assert_eq!(server.fetch(link).await.status(), 403);
    assert!(server.completed(&export.job).await.bytes == export.bytes);
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"new");
    for (expires, status) in [(1_700_000_000u64, 410), (99_000_000_000, 200)] {
        let link = format!("/exports/{id}/export.parquet?expires={expires}");
        let signature = hex::encode(ring::hmac::sign(&key, link.as_bytes()));
        assert_eq!(server.fetch(&format!("{link}&signature={signature}")).await.status(), status);
    }
    let brief = server.export(small()).await.job;
    let kept = folder.path("slotflow-data/exports").join(brief["id"].as_str().unwrap());
    assert!(kept.exists());
    eventually("the file to go", async || (!kept.exists()).then_some(())).await;
    assert_eq!(server.fetch(&job_path(&brief)).await.status(), 404);
    assert!([404, 410].contains(&status_of(&server, &brief["downloadUrl"]).await));
}

#[tokio::test(flavor = "multi_thread")]
async fn jobs_take_turns_can_be_cancelled_and_go_on_after_a_restart() {
    let folder = Folder::new();
    let mut server = folder.run(IDLE).await;
    let long = [server.begin_export(&long()).await, server.begin_export(&long()).await];
    for job in &long {
        reach(&server, job, "PROCESSING").await;
    }
    let waiting = server.begin_export(&small()).await;
    assert_eq!(server.get(&job_path(&waiting)).await["status"], "PENDING");
    server.kill().await;

    server = folder.run(IDLE).await;
    for job in &long {
        reach(&server, job, "PROCESSING").await;
    }
    let query = "mutation ($id: ID!) { cancelExport(id: $id) { status } }";
    let (_, reply) = server.graphql(query, json!({"id": long[0]["id"]})).await;
    assert_eq!(reply["data"]["cancelExport"]["status"], "CANCELLED");
    assert_eq!(server.completed(&waiting).await.rows().await, [json!({"one": 1})]);

    // An orderly stop does not count among a job's three attempts.
    assert!(server.terminate().await.success());
    for _ in 0..2 {
        server = folder.run(IDLE).await;
        eventually("the job to be taken up", async || {
            let job = server.get(&job_path(&long[1])).await;
            assert_ne!(job["status"], "FAILED");
            (job["updatedAt"] != server.get(&job_path(&long[1])).await["updatedAt"]).then_some(())
        })
        .await;
        server.kill().await;
    }
    let server = folder.run(IDLE).await;
    assert_eq!(server.ended(&long[1]).await["error"], "the server died during each of 3 attempts");
    assert_eq!(server.ended(&long[0]).await["status"], "CANCELLED");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_waits_for_clickhouse_to_come_back() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 2, 5));
    let mut own = OwnClickHouse::start().await;
    let server = folder.run(&(geyser.source() + &own.database.store(&own.database.url))).await;
    geyser.finalize(&chain).await;
    server.reach("/store/committed", chain[1].meta.slot).await;
    own.kill().await;
    let job = server.begin_export(&json!({"sql": "SELECT fee FROM transactions"})).await;
    eventually("an attempt to fail", async || {
        server.log().contains("cannot read history").then_some(())
    })
    .await;
    own.restart().await;
    assert_eq!(server.completed(&job).await.job["rowCount"], 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_floor_the_caps_and_the_quota_hold() {
    let folder = Folder::new();
    let mut server = folder.run(&format!("{IDLE}exports: {{path: config.yaml/hush}}\n")).await;
    let (status, reply) = server.try_export(&small()).await;
    assert!(status == 503 && !reply.to_string().contains("hush"), "{reply}");
    server.terminate().await;
    server = folder.run(IDLE).await;
    let begun = server.begin_export(&long()).await;
    server.terminate().await;
    server = folder.run_with(IDLE, &[("EXPORT_MIN_FREE_SPACE_GB", "1e9")]).await;
    assert_eq!(server.ended(&begun).await["error"], "the disk has no room for exports");
    assert_eq!(server.try_export(&small()).await.0, 507);
    let query = r#"mutation { exportQuery(config: {format: CSV, sql: "SELECT 1"}) { id } }"#;
    let (_, reply) = server.graphql(query, json!({})).await;
    assert_eq!(reply["errors"][0]["extensions"]["code"], "EXPORT_JOB_CREATION_ERROR");

    server.terminate().await;
    let mut server = folder.run(IDLE).await;
    let mut jobs = vec![server.export(small()).await.job];
    let cap = jobs[0]["fileSize"].as_u64().unwrap() * 3;
    server.terminate().await;
    let limits = [tiers("100000"), vec![("RATE_LIMIT_EXPORT", "4")]].concat();
    let server =
        folder.run_with(&format!("{IDLE}{LIMITED}exports: {{max_total: {cap}B}}\n"), &limits).await;
    assert_eq!(server.try_export(&json!({"sql": "SELECT no"})).await.0, 400);
    for _ in 0..3 {
        assert_eq!(status_of(&server, &jobs[0]["downloadUrl"]).await, 200);
        jobs.push(server.export(small()).await.job);
    }
    reach(&server, &jobs[1], "FAILED").await;
    for (job, status) in jobs.iter().zip([410, 410, 200, 200]) {
        assert_eq!(status_of(&server, &job["downloadUrl"]).await, status);
    }
    let large =
        json!({"sql": format!("SELECT sqrt(unnest({:?})) AS root", Vec::from_iter(0..1000))});
    let failed = server.ended(&server.begin_export(&large).await).await;
    assert!(failed["error"].as_str().unwrap().contains(&format!("over {cap} bytes")), "{failed}");
    let left = folder.path("slotflow-data/exports").join(failed["id"].as_str().unwrap());
    assert_eq!(left.read_dir().unwrap().count(), 2, "only its record and its lock");

    let refused = server.post("/exports", small().to_string()).send().await.unwrap();
    let wait: u64 = header(&refused, "retry-after").unwrap().parse().unwrap();
    assert!(refused.status() == 429 && (3000..=3600).contains(&wait));
    let (status, reply) = server.graphql(query, json!({})).await;
    assert_eq!((status, &reply["extensions"]["tier"]), (429, &json!("export")));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_replica_reports_and_cancels_and_those_with_one_folder_serve_its_files() {
    let (redis, folders) = (Redis::start().await, [(); 3].map(|()| Folder::new()));
    let config = format!("{IDLE}{LIMITED}{}", redis.config());
    let limits = [tiers("100000"), vec![("RATE_LIMIT_EXPORT", "3")]].concat();
    let shared = format!("{config}exports: {{path: '{}'}}\n", folders[0].path("shared").display());
    let (owner, near, far) = (
        folders[0].run_with(&shared, &limits).await,
        folders[1].run_with(&shared, &limits).await,
        folders[2].run_with(&config, &limits).await,
    );
    let export = owner.export(small()).await;
    assert_eq!(far.ended(&export.job).await, export.job);
    assert!(near.completed(&export.job).await.bytes == export.bytes);
    let elsewhere = far.fetch(export.job["downloadUrl"].as_str().unwrap()).await;
    assert!(elsewhere.text().await.unwrap().contains("another replica"));

    let long = owner.begin_export(&long()).await;
    reach(&far, &long, "PROCESSING").await;
    cancel(&far, &long).await;
    reach(&owner, &long, "CANCELLED").await;
    reach(&far, &long, "CANCELLED").await;

    far.export(small()).await;
    assert_eq!(near.try_export(&small()).await.0, 429);
}

#[tokio::test(flavor = "multi_thread")]
async fn progress_rises_with_the_rows() {
    let folder = Folder::new();
    let server = folder.run(IDLE).await;
    let request = json!({"sql": format!("{} SELECT n FROM million", *MILLION), "format": "csv"});
    let (path, mut seen) = (job_path(&server.begin_export(&request).await), Vec::new());
    eventually("the export to complete", async || {
        let job = server.get(&path).await;
        seen.push((job["progress"].as_f64().unwrap(), job["rowCount"].as_u64()));
        (job["status"] == "COMPLETED").then_some(())
    })
    .await;
    assert!(seen.is_sorted() && seen.last() == Some(&(100.0, Some(1_000_000))));
    assert!(
        seen.iter()
            .any(|(percent, rows)| (50.0..99.0).contains(percent) && *rows < Some(1_000_000))
    );
}
