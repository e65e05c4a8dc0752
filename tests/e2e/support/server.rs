//! The binary under test.

use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use serde_json::Value;
use slotflow_chain::tables::Table;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use super::{PATIENCE, Subscriber, eventually};

/// A scratch folder to run the binary in.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_slotflow"));
        command.args(arguments).current_dir(&self.0).kill_on_drop(true);
        for name in ["RUST_LOG", "NODE_ENV", "CLICKHOUSE_URL", "REDIS_HOST"] {
            command.env_remove(name);
        }
        command.env("ENABLE_RATE_LIMIT", "false");
        command
    }

    /// `slotflow run` with this config, on a free port.
    pub async fn run(&self, config: &str) -> Server {
        self.run_with(config, &[]).await
    }

    /// The same, with some environment variables.
    pub async fn run_with(&self, config: &str, variables: &[(&str, &str)]) -> Server {
        self.write("config.yaml", format!("port: 0\n{config}"));
        let mut command = self.command(&["run", "config.yaml"]);
        command.envs(variables.iter().copied());
        Server::start(command).await
    }

    /// What a command that must succeed prints.
    pub async fn output(&self, arguments: &[&str]) -> String {
        let output = timeout(PATIENCE, self.command(arguments).output())
            .await
            .expect("it kept running")
            .unwrap();
        let [printed, errors] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(output.status.success(), "{printed}{errors}");
        printed
    }

    /// What a command that must fail says.
    pub async fn refusal(&self, arguments: &[&str]) -> String {
        let output = timeout(PATIENCE, self.command(arguments).output())
            .await
            .expect("it kept running")
            .unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

pub struct Server {
    pub address: String,
    /// The line that says where it listens.
    pub greeting: String,
    child: Child,
    _output: Lines<BufReader<ChildStdout>>,
    log: tempfile::NamedTempFile,
    client: reqwest::Client,
}

impl Server {
    pub async fn start(mut command: Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut child =
            command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        let greeting = timeout(PATIENCE, output.next_line()).await.unwrap().unwrap();
        let greeting = greeting
            .unwrap_or_else(|| panic!("it exited: {}", std::fs::read_to_string(&log).unwrap()));
        let address = greeting
            .split("://")
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .replace("0.0.0.0", "127.0.0.1");
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { address, greeting, child, _output: output, log, client }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub async fn connect(&self) -> Subscriber {
        Subscriber::connect(&self.address).await
    }

    pub fn post(&self, path: &str, body: impl Into<reqwest::Body>) -> reqwest::RequestBuilder {
        self.request(reqwest::Method::POST, path).body(body)
    }

    pub async fn fetch(&self, path: &str) -> reqwest::Response {
        self.request(reqwest::Method::GET, path).send().await.unwrap()
    }

    pub fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    pub async fn get(&self, path: &str) -> Value {
        successful(self.fetch(path).await).await
    }

    pub async fn sql(&self, commitment: &str, sql: &str) -> Value {
        successful(
            self.post(&format!("/sql?commitment={commitment}"), sql.to_owned())
                .send()
                .await
                .unwrap(),
        )
        .await
    }

    /// The rows of a query at the finalized commitment.
    pub async fn rows(&self, sql: &str) -> Vec<Value> {
        serde_json::from_value(self.sql("finalized", sql).await["rows"].take()).unwrap()
    }

    /// The same, as [lines](super::script::line).
    pub async fn lines(&self, sql: &str) -> Vec<String> {
        self.rows(sql).await.iter().map(super::script::line).collect()
    }

    /// Every row of every table, in order.
    pub async fn all_rows(&self, filter: &str) -> Vec<Value> {
        let mut rows = Vec::new();
        for table in Table::ALL {
            let (name, key) = (table.name(), table.key().join(", "));
            rows.extend(
                self.rows(&format!("SELECT * FROM {name} WHERE {filter} ORDER BY {key}")).await,
            );
        }
        rows
    }

    /// The sum of a metric's series whose names and labels start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> Option<f64> {
        let text = self.fetch("/metrics").await.text().await.unwrap();
        let values = text.lines().filter(|line| line.starts_with(prefix));
        values
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
    }

    /// Waits for a value in `/status`, named by a JSON pointer, and returns the whole status.
    pub async fn reach(&self, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        let check = async || {
            Some(self.get("/status").await).filter(|status| status.pointer(pointer) == Some(&value))
        };
        eventually(&format!("{pointer} to be {value}"), check).await
    }

    /// Sends SIGTERM, and waits.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal().await;
        self.exit().await
    }

    /// Sends SIGTERM.
    pub async fn signal(&self) {
        let id = self.child.id().unwrap().to_string();
        assert!(
            Command::new("sh").args(["-c", "kill \"$0\"", &id]).status().await.unwrap().success()
        );
    }

    pub async fn exit(&mut self) -> ExitStatus {
        timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap()
    }

    /// Waits until `/health` says that it is ready.
    pub async fn ready(&self) {
        eventually("readiness", async || {
            self.fetch("/health").await.status().is_success().then_some(())
        })
        .await;
    }

    /// Sends SIGKILL.
    pub async fn kill(mut self) {
        if self.child.id().is_some() {
            self.child.kill().await.unwrap();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

async fn successful(response: reqwest::Response) -> Value {
    assert!(response.status().is_success(), "{}", response.text().await.unwrap());
    response.json().await.unwrap()
}
