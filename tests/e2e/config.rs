//! The config file.

use crate::support::{Folder, Geyser, Server};

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_config_is_refused_with_the_place_and_the_cause() {
    let folder = Folder::new();
    let source = "sources:\n  a:\n    url: http://127.0.0.1:1\n";
    for (config, said) in [
        (format!("{source}prot: 1"), &["line 4: unknown key `prot`; the nearest is `port`"][..]),
        (
            format!("{source}    x-token: hush"),
            &["line 4: unknown key `x-token`; the nearest is `x_token`"],
        ),
        (
            format!("{source}store:\n  clickhouse:\n    usr: me"),
            &["line 6: unknown key `usr`; the nearest is `user`"],
        ),
        (format!("{source}port: 99999"), &["cannot use `99999`", "line 4"]),
        (format!("{source}workers: 0"), &["cannot use `0`", "line 4"]),
        (format!("{source}store: parquet"), &["expected `none`, or a mapping", "line 4"]),
        (
            format!("{source}    x_token: ${{NOT_SET}}"),
            &["${NOT_SET}: environment variable not found", "line 4"],
        ),
        (format!("{source}    x_token: \"hush\n"), &["line 4"]),
        (format!("{source}  a:\n    url: http://127.0.0.1:2"), &["duplicate", "line 4"]),
        (
            format!("{source}    files: ."),
            &["sources.a: a source needs one of `url`, `rpc` and `files`"],
        ),
        (
            "sources:\n  a: {url: 'hush.example:443'}".into(),
            &["sources.a: the URL must look like https://"],
        ),
        ("sources:\n  a: {files: absent}".into(), &["sources.a: cannot read absent"]),
        (format!("{source}    start: 5"), &["sources.a: `start`, `end`", "go with `rpc`"]),
        (
            "sources:\n  a: {rpc: 'http://127.0.0.1:1', start: 7 fortnights}".into(),
            &["expected a slot, or a time back", "line 2"],
        ),
        (
            format!("{source}filter:\n  programs: [pump]"),
            &["cannot use `pump`: it is not a base58 address", "line 5"],
        ),
        (format!("{source}filter: {{accounts: []}}"), &["filter: its lists are empty"]),
        (
            "sources:\n  a: {url: 'http://127.0.0.1:1', x_token:hush}".into(),
            &["line 2: unknown key `x_token`"],
        ),
        (format!("port:\u{a0}1\n{source}"), &["line 1: there is a no-break space"]),
        (
            format!("{source}store: {{retention: {{age: 6m}}}}"),
            &["write `min` for minutes", "line 4"],
        ),
        (format!("{source}store: {{retention: {{age: 30}}}}"), &["expected a time with its unit"]),
        (
            format!("{source}store: {{retention: {{size: 500}}}}"),
            &["expected a size with its unit"],
        ),
        (
            format!("{source}store: {{keep: {{programs: []}}}}"),
            &["store.keep: its lists are empty"],
        ),
        (
            format!("{source}store: {{keep: {{tables: [log]}}}}"),
            &["expected one of blocks, transactions"],
        ),
        (format!("{source}store: {{keep: {{tables: [logs]}}}}"), &["`logs` needs `instructions`"]),
        (format!("{source}store: {{drop: {{tables: [blocks]}}}}"), &["are always kept"]),
        (
            format!("{source}store: {{drop: {{programs: [{}]}}}}", "1".repeat(32)),
            &["dropped whole"],
        ),
        ("port: 1".into(), &["there is nothing to read"]),
        (String::new(), &["there is nothing to read"]),
    ] {
        folder.write("bad.yaml", &config);
        let error = folder.refusal(&["run", "bad.yaml"]).await;
        assert!(
            error.starts_with("error: bad.yaml: ") && said.iter().all(|part| error.contains(part)),
            "{config}\n{error}"
        );
        assert!(!error.contains("hush"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn paths_are_relative_to_the_file_however_it_was_saved() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let text = format!(
        "\u{feff}# costs ${{NOTHING}}\nport: ${{PORT}}\n{}store:\n  path: my data\n",
        geyser.source()
    );
    let utf16 = text.replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, bytes) in [("a", text.into_bytes()), ("b", utf16)] {
        folder.write(&format!("{name}/config.yaml"), bytes);
        let mut command = folder.command(&["run", &format!("{name}/config.yaml")]);
        command.env("PORT", "0");
        let server = Server::start(command).await;
        assert_eq!(
            server.greeting,
            format!("listening on http://{}, storing Parquet in {name}/my data", server.address)
        );
        assert!(folder.path(format!("{name}/my data/manifest.json")).exists());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_configs_run() {
    let geyser = Geyser::start().await;
    for (name, subscriptions) in [("slotflow.yaml", 1), ("relay.yaml", 2)] {
        let folder = Folder::new();
        std::fs::copy(format!("{}/configs/{name}", env!("CARGO_MANIFEST_DIR")), folder.path(name))
            .unwrap();
        let mut command = folder.command(&["run", name, "--port", "0"]);
        command
            .env("GEYSER_URL", format!("http://127.0.0.1:{}", geyser.port))
            .env("GEYSER_TOKEN", "token");
        let _server = Server::start(command).await;
        geyser.subscribed(subscriptions).await;
    }
}
