//! What is known of a job, and the folder that keeps that beside its files.
//!
//! A server holds a job's lock for as long as it owes the job work. So several can share one folder,
//! and the first to find a job that nobody holds takes it up.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_query::export::Request;
use slotflow_sinks::{At, DiskError, read_json, write_json};
use uuid::Uuid;

pub(super) const MANIFEST: &str = "manifest.json";
const RECORD: &str = "job.json";

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, async_graphql::Enum,
)]
#[serde(rename_all = "UPPERCASE")]
#[graphql(name = "ExportJobStatus")]
pub(crate) enum Status {
    #[default]
    Pending,
    Processing,
    Completed,
    Failed,
    Cancelled,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Time(DateTime<Utc>);

/// What a client is told.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) status: Status,
    pub(crate) progress: f64,
    pub(crate) row_count: Option<u64>,
    pub(crate) file_size: Option<u64>,
    pub(crate) file_path: Option<String>,
    pub(crate) download_url: Option<String>,
    pub(crate) manifest_url: Option<String>,
    pub(crate) error: Option<String>,
    pub(crate) slot: Option<Slot>,
    pub(crate) gaps: Vec<(Slot, Slot)>,
    pub(crate) created_at: Time,
    pub(crate) updated_at: Time,
    pub(crate) completed_at: Option<Time>,
    /// Every job that has ended has one.
    pub(crate) expires_at: Option<Time>,
}

/// What is kept.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) job: Job,
    pub(super) request: Request,
    pub(super) attempts: u32,
    /// Signs its links, unless the config has a secret.
    pub(super) secret: [u8; 32],
}

/// That of one job.
#[derive(Debug, Clone)]
pub(super) struct Folder(PathBuf);

impl Time {
    pub(super) fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub(super) fn after(wait: Duration) -> Self {
        Self((SystemTime::now() + wait).into())
    }

    pub(super) fn seconds(self) -> i64 {
        self.0.timestamp()
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.0.to_rfc3339_opts(SecondsFormat::Millis, true)
    }
}

impl TryFrom<String> for Time {
    type Error = chrono::ParseError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl Job {
    pub(super) fn has_ended(&self) -> bool {
        self.expires_at.is_some()
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= Time::now())
    }

    /// Without a file, which is how every job but a completed one ends.
    pub(super) fn end(&mut self, status: Status, error: Option<String>, life: Duration) {
        (self.status, self.error, self.updated_at) = (status, error, Time::now());
        (self.file_path, self.file_size, self.row_count) = (None, None, None);
        self.expires_at = Some(Time::after(life));
    }
}

fn unless_absent<T: Default>(result: std::io::Result<T>, path: &Path) -> Result<T, DiskError> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        result => result.at(path),
    }
}

impl Folder {
    /// `None` unless this is an id as we make them, and so cannot lead out of `root`.
    pub(super) fn of(root: &Path, id: &str) -> Option<Self> {
        (Uuid::try_parse(id).ok()?.to_string() == id).then(|| Self(root.join(id)))
    }

    /// A new one, and its id.
    pub(super) fn create(root: &Path) -> Result<(Self, String), DiskError> {
        let id = Uuid::new_v4().to_string();
        fs::create_dir_all(root.join(&id)).at(root)?;
        Ok((Self(root.join(&id)), id))
    }

    pub(super) fn all(root: &Path) -> Result<Vec<Self>, DiskError> {
        let entries = unless_absent(root.read_dir().and_then(Iterator::collect), root)?;
        let named = |entry: fs::DirEntry| Self::of(root, entry.file_name().to_str()?);
        Ok(Vec::into_iter(entries).filter_map(named).collect())
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// `None` if someone else has it.
    pub(super) fn lock(&self) -> Result<Option<File>, DiskError> {
        let file = File::create(self.file("lock")).at(&self.0)?;
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            locked => locked.map(|()| Some(file)).at(&self.0),
        }
    }

    pub(super) fn read(&self) -> Result<Option<Record>, DiskError> {
        read_json(&self.file(RECORD))
    }

    pub(super) fn save(&self, record: &Record) -> Result<(), DiskError> {
        write_json(&self.file(RECORD), record)
    }

    /// An empty folder for work in progress.
    pub(super) fn scratch(&self) -> Result<PathBuf, DiskError> {
        self.remove_scratch()?;
        fs::create_dir(self.file("scratch")).map(|()| self.file("scratch")).at(&self.0)
    }

    pub(super) fn remove_scratch(&self) -> Result<(), DiskError> {
        unless_absent(fs::remove_dir_all(self.file("scratch")), &self.0)
    }

    /// Takes a finished file out of the scratch folder.
    pub(super) fn keep(&self, name: &str) -> Result<(), DiskError> {
        fs::rename(self.file("scratch").join(name), self.file(name)).at(&self.0)
    }

    /// Leaves only the record.
    pub(super) fn remove_files(&self, record: &Record) -> Result<(), DiskError> {
        let remove = |name| unless_absent(fs::remove_file(self.file(name)), &self.0);
        [record.request.format.file_name(), MANIFEST].into_iter().try_for_each(remove)?;
        self.remove_scratch()
    }

    pub(super) fn remove(&self) -> Result<(), DiskError> {
        unless_absent(fs::remove_dir_all(&self.0), &self.0)
    }
}
