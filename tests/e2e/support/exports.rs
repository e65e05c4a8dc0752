//! Export jobs, as a client sees them.

use std::sync::LazyLock;

use serde_json::Value;

use super::{Folder, Server, eventually};
use crate::etl::read;

/// A job that has completed, its file, and its manifest.
pub struct Export {
    pub job: Value,
    pub bytes: Vec<u8>,
    pub manifest: Value,
}

/// A table of that many rows, which needs no history.
pub static MILLION: LazyLock<String> = LazyLock::new(|| {
    let numbers = Vec::from_iter(0..1000);
    format!(
        "WITH n AS (SELECT unnest({numbers:?}) AS n), million AS (SELECT a.n | b.n AS n FROM n a, n b)"
    )
});

/// A query that has 10^12 rows to go through.
pub fn endless(columns: &str) -> String {
    format!("{} SELECT {columns} FROM million x, million y", *MILLION)
}

pub fn job_path(job: &Value) -> String {
    format!("/exports/{}", job["id"].as_str().unwrap())
}

impl Server {
    /// The status and the reply.
    pub async fn try_export(&self, request: &Value) -> (u16, Value) {
        let response = self.post("/exports", request.to_string()).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub async fn begin_export(&self, request: &Value) -> Value {
        let (status, job) = self.try_export(request).await;
        assert_eq!((status, &job["status"]), (202, &"PENDING".into()), "{job}");
        job
    }

    pub async fn ended(&self, job: &Value) -> Value {
        let check =
            async || Some(self.get(&job_path(job)).await).filter(|it| it["expiresAt"].is_string());
        eventually("an export to end", check).await
    }

    pub async fn completed(&self, job: &Value) -> Export {
        let job = self.ended(job).await;
        assert_eq!(
            (&job["status"], &job["progress"]),
            (&"COMPLETED".into(), &100.0.into()),
            "{job}"
        );
        let file = self.fetch(job["downloadUrl"].as_str().unwrap()).await.error_for_status();
        let bytes = file.unwrap().bytes().await.unwrap().to_vec();
        assert_eq!(job["fileSize"], bytes.len());
        Export { manifest: self.get(job["manifestUrl"].as_str().unwrap()).await, job, bytes }
    }

    pub async fn export(&self, request: Value) -> Export {
        self.completed(&self.begin_export(&request).await).await
    }
}

impl Export {
    /// As DuckDB reads them.
    pub async fn rows(&self) -> Vec<Value> {
        let (folder, name) = (Folder::new(), self.job["filePath"].as_str().unwrap());
        folder.write(name, &self.bytes);
        let [rows] = read(&folder, [name]).await;
        assert_eq!(self.job["rowCount"], rows.len());
        rows
    }
}
