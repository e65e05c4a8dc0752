//! Export jobs: they wait their turn, outlast the process, and end in files that signed links lead to.

mod links;
mod record;
mod routes;
mod running;
mod sweep;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use slotflow_chain::describe;
use slotflow_query::Engine;
use slotflow_query::export::{ExportError, Request, Workspace};
use slotflow_sinks::redis::{Redis, cmd};
use slotflow_sinks::{Disk, DiskError};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::links::is_download;
use self::record::{Folder, Record, Time};
pub(crate) use self::record::{Job, Status};
pub(crate) use self::routes::{described, routes};
use self::running::Running;
use crate::Services;
use crate::guard::Meter;
use crate::http::Failure;

const AT_ONCE: usize = 2;
const MOST_WAITING: usize = 100;
/// How long a job without a file is remembered.
const FAILED_LIFE: Duration = Duration::from_hours(7 * 24);
/// Unless it is set, this much of the disk is left free, or of a small one a part in this many.
const RESERVE: (u64, u64) = (20 << 30, 10);
const NO_SUCH_JOB: &str = "there is no such export, or it has expired";

/// Where exports are kept, and how many.
#[derive(Debug, Clone)]
pub struct ExportSettings {
    /// By default it is in the store's.
    pub folder: Option<PathBuf>,
    /// Signs links. Without it, each job makes its own.
    pub secret: Option<String>,
    /// How long a file is kept.
    pub life: Duration,
    /// The bytes of the disk that are left free.
    pub min_free: Option<u64>,
    /// The most bytes of all files.
    pub max_total: u64,
    /// The most bytes of one.
    pub max_file: u64,
}

/// See the module's documentation.
pub struct Exports {
    engine: Arc<Engine>,
    settings: ExportSettings,
    root: PathBuf,
    /// What the store wants left free, which exports must not take from it.
    store_reserve: u64,
    redis: Option<Arc<Redis>>,
    turns: Semaphore,
    /// The jobs that this process owes work.
    running: Mutex<HashMap<String, Arc<Running>>>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

fn shared_key(id: &str) -> String {
    format!("slotflow:export:{id}")
}

impl Services {
    pub(crate) fn exports(&self) -> Result<&Arc<Exports>, Failure> {
        self.exports.as_ref().ok_or_else(Failure::no_store)
    }
}

impl Exports {
    /// For a store on `disk`. Jobs that were left unfinished go on once the API is served.
    pub fn new(
        engine: Arc<Engine>,
        settings: ExportSettings,
        disk: &Disk,
        redis: Option<Arc<Redis>>,
    ) -> Self {
        Self {
            engine,
            root: settings.folder.clone().unwrap_or_else(|| disk.folder.join("exports")),
            store_reserve: disk.reserve.unwrap_or(0),
            settings,
            redis,
            turns: Semaphore::new(AT_ONCE),
            running: Mutex::default(),
            tasks: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    fn workspace(&self, folder: PathBuf) -> Workspace {
        let mut disk = Disk { folder, reserve: None };
        let usual = disk.free_and_size().map_or(0, |[_, size]| RESERVE.0.min(size / RESERVE.1));
        disk.reserve = Some(self.settings.min_free.unwrap_or(usual).max(self.store_reserve));
        Workspace { disk, largest: self.settings.max_file.min(self.settings.max_total) }
    }

    /// Begins a job. Only one that is accepted counts against its client's quota.
    pub(crate) async fn submit(
        self: &Arc<Self>,
        request: Request,
        meter: &Meter,
    ) -> Result<Job, Failure> {
        meter.describe(&request.sql);
        self.engine.check_export(request.clone()).await?;
        slotflow_sinks::At::at(std::fs::create_dir_all(&self.root), &self.root)?;
        self.workspace(self.root.clone()).check_room()?;
        if self.running.lock().len() >= MOST_WAITING {
            let why = format!("{MOST_WAITING} exports are waiting already: try again later");
            return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, why));
        } else if !meter.pay_for_export().await {
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, "too many exports"));
        }
        let (folder, id) = Folder::create(&self.root)?;
        let (now, lock) = (Time::now(), folder.lock()?);
        let job = Job { id, created_at: now, updated_at: now, ..Job::default() };
        let record = Record { job: job.clone(), request, attempts: 0, secret: rand::random() };
        block_in_place(|| folder.save(&record))?;
        self.start(folder, record, lock);
        self.share(&job).await;
        Ok(job)
    }

    /// A job of this server or, through Redis, of another.
    pub(crate) async fn job(&self, id: &str) -> Result<Option<Job>, Failure> {
        if let Some(running) = self.running.lock().get(id) {
            return Ok(Some(self.told(&running.record())));
        }
        let Some(folder) = Folder::of(&self.root, id) else { return Ok(None) };
        let mut job = block_in_place(|| folder.read())?.map(|record| self.told(&record));
        if !job.as_ref().is_some_and(Job::has_ended) {
            job = self.shared(id).await.or(job);
        }
        Ok(job.filter(|job| !job.has_expired()))
    }

    /// Stops a job, or deletes the file of one that has completed.
    pub(crate) async fn cancel(self: &Arc<Self>, id: &str) -> Result<Option<Job>, Failure> {
        let Some(folder) = Folder::of(&self.root, id) else { return Ok(None) };
        // It may be one that nobody has taken up yet.
        block_in_place(|| self.tend(&folder))?;
        let running = self.running.lock().get(id).cloned();
        if let Some(running) = running {
            running.cancel().await;
        }
        let Some(job) = self.job(id).await? else { return Ok(None) };
        match (job.status, block_in_place(|| folder.read())?) {
            (Status::Failed | Status::Cancelled, _) => {}
            (_, Some(record)) if record.job.has_ended() => {
                self.withdraw(&folder, record, Status::Cancelled, None).await?
            }
            _ if !job.has_ended() && self.cancel_elsewhere(id).await => {}
            _ => return Err(Failure::new(StatusCode::CONFLICT, "another replica has this export")),
        }
        self.job(id).await
    }

    /// Deletes a job's files, and remembers why.
    async fn withdraw(
        &self,
        folder: &Folder,
        mut record: Record,
        status: Status,
        why: Option<String>,
    ) -> Result<(), DiskError> {
        record.job.end(status, why, FAILED_LIFE);
        // The files go first, since they may be what leaves no room for the record.
        block_in_place(|| folder.remove_files(&record).and_then(|()| folder.save(&record)))?;
        self.share(&record.job).await;
        Ok(())
    }

    /// Tells the other replicas.
    async fn share(&self, job: &Job) {
        if let Some((redis, text)) = self.redis.as_ref().zip(serde_json::to_string(job).ok()) {
            let until = job.expires_at.unwrap_or_else(|| Time::after(FAILED_LIFE)).seconds() + 1;
            let mut command = cmd("SET");
            command.arg(shared_key(&job.id)).arg(text).arg("EXAT").arg(until);
            redis.run::<()>("set", &command).await;
        }
    }

    async fn shared(&self, id: &str) -> Option<Job> {
        let redis = self.redis.as_ref()?;
        let text: Option<String> = redis.run("get", cmd("GET").arg(shared_key(id))).await?;
        serde_json::from_str(&text?).ok()
    }
}

impl From<ExportError> for Failure {
    fn from(error: ExportError) -> Self {
        let status = match error {
            ExportError::Query(error) => return error.into(),
            ExportError::Refused(_) | ExportError::TooLarge(_) => StatusCode::BAD_REQUEST,
            ExportError::NoRoom => StatusCode::INSUFFICIENT_STORAGE,
            ExportError::Disk(_) => {
                tracing::warn!("{}", describe(&error));
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error.to_string())
    }
}

impl From<DiskError> for Failure {
    fn from(error: DiskError) -> Self {
        ExportError::from(error).into()
    }
}
