//! One job, from waiting its turn to its end.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{counter, histogram};
use parking_lot::Mutex;
use slotflow_chain::describe;
use slotflow_query::export::{ExportError, Manifest, Progress, Workspace};
use slotflow_sinks::redis::cmd;
use slotflow_sinks::replace;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::record::{Folder, MANIFEST, Record, Status, Time};
use super::{Exports, FAILED_LIFE, shared_key};

const MOST_ATTEMPTS: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// How often other replicas are told of a job's progress, and heard if they cancel it.
const SHARE_EVERY: Duration = Duration::from_millis(500);
const ROOM_EVERY: Duration = Duration::from_millis(100);
const CANCEL_ROUNDS: usize = 10;

pub(super) struct Running {
    folder: Folder,
    state: Mutex<(Record, Arc<Progress>)>,
    cancelled: CancellationToken,
    ended: CancellationToken,
}

fn cancel_key(id: &str) -> String {
    shared_key(id) + ":cancel"
}

async fn until_full(workspace: &Workspace) -> ExportError {
    loop {
        if let Err(error) = workspace.check_room() {
            return error;
        }
        sleep(ROOM_EVERY).await;
    }
}

impl Running {
    pub(super) fn record(&self) -> Record {
        let (mut record, progress) = self.state.lock().clone();
        if record.job.status == Status::Processing {
            let (job, (percent, rows)) = (&mut record.job, progress.get());
            (job.progress, job.row_count, job.updated_at) = (percent, Some(rows), Time::now());
        }
        record
    }

    pub(super) async fn cancel(&self) {
        self.cancelled.cancel();
        self.ended.cancelled().await;
    }

    /// Nobody is told of a change before it is saved.
    fn change(&self, change: impl FnOnce(&mut Record)) -> Result<(), ExportError> {
        let mut record = self.record();
        change(&mut record);
        block_in_place(|| self.folder.save(&record))?;
        self.state.lock().0 = record;
        Ok(())
    }
}

impl Exports {
    pub(super) fn start(self: &Arc<Self>, folder: Folder, mut record: Record, lock: Option<File>) {
        (record.job.status, record.job.progress, record.job.row_count) =
            (Status::Pending, 0.0, None);
        let (id, exports) = (record.job.id.clone(), self.clone());
        let (state, [cancelled, ended]) =
            (Mutex::new((record, Arc::default())), Default::default());
        let running = Arc::new(Running { folder, state, cancelled, ended });
        self.running.lock().insert(id.clone(), running.clone());
        self.tasks.spawn(async move {
            let _at_last = running.ended.drop_guard_ref();
            // With no record of its end, the job is taken up again.
            if let Err(error) = exports.see_through(&running, &id).await {
                tracing::warn!(id, "cannot record the end of an export: {}", describe(&error));
            }
            exports.running.lock().remove(&id);
            drop(lock);
        });
    }

    async fn see_through(self: &Arc<Self>, running: &Running, id: &str) -> Result<(), ExportError> {
        let (status, why) = tokio::select! {
            outcome = self.attempts(running) => match outcome {
                Ok(()) => (Status::Completed, None),
                Err(error) => (Status::Failed, Some(error)),
            },
            () = running.cancelled.cancelled() => (Status::Cancelled, None),
            () = self.share_until_cancelled(running, id) => (Status::Cancelled, None),
            // An attempt that an orderly stop cuts short is not held against the job.
            () = self.stop.cancelled() => return running.change(|record| {
                record.attempts -= u32::from(record.job.status == Status::Processing);
                record.job.status = Status::Pending;
            }),
        };
        counter!("export_jobs_total", "status" => format!("{status:?}").to_lowercase())
            .increment(1);
        if status == Status::Completed {
            self.share(&self.told(&running.record())).await;
            self.sweep().await;
            return Ok(());
        }
        why.iter().for_each(|error| tracing::warn!(id, "an export failed: {}", describe(error)));
        // DataFusion may name a file that it could not spill to.
        let why = why.map(|error| error.to_string().replace(&*self.root.to_string_lossy(), ""));
        // The query may not have stopped yet. The next sweep removes what it leaves.
        _ = block_in_place(|| running.folder.remove_files(&running.record()));
        running.change(|record| record.job.end(status, why, FAILED_LIFE))?;
        self.share(&running.record().job).await;
        Ok(())
    }

    async fn attempts(&self, running: &Running) -> Result<(), ExportError> {
        let _turn = self.turns.acquire().await;
        while running.record().attempts < MOST_ATTEMPTS {
            let (start, progress) = (Instant::now(), Arc::<Progress>::default());
            running.state.lock().1 = progress.clone();
            running.change(|record| {
                (record.attempts, record.job.status) = (record.attempts + 1, Status::Processing)
            })?;
            let workspace = self.workspace(block_in_place(|| running.folder.scratch())?);
            let Record { request, attempts, .. } = running.record();
            let outcome = tokio::select! {
                outcome = self.engine.export(request, workspace.clone(), progress) => outcome,
                error = until_full(&workspace) => Err(error),
            };
            match outcome {
                Err(error) if error.is_passing() && attempts < MOST_ATTEMPTS => {
                    sleep(RETRY_AFTER * attempts).await
                }
                outcome => return self.complete(running, outcome?, start.elapsed()),
            }
        }
        Err(ExportError::Refused(format!(
            "the server died during each of {MOST_ATTEMPTS} attempts"
        )))
    }

    fn complete(
        &self,
        running: &Running,
        done: Manifest,
        took: Duration,
    ) -> Result<(), ExportError> {
        let (folder, format) = (&running.folder, running.record().request.format);
        block_in_place(|| {
            replace(&folder.file(MANIFEST), |file| {
                std::io::Write::write_all(file, &serde_json::to_vec_pretty(&done)?)
            })?;
            folder.keep(format.file_name()).and_then(|()| folder.remove_scratch())
        })?;
        let label = [("format", format!("{format:?}").to_uppercase())];
        histogram!("export_job_duration_seconds", &label).record(took);
        histogram!("export_file_size_bytes", &label).record(done.file_size as f64);
        running.change(|Record { job, .. }| {
            job.end(Status::Completed, None, self.settings.life);
            (job.progress, job.completed_at) = (100.0, Some(job.updated_at));
            (job.row_count, job.file_size) = (Some(done.row_count), Some(done.file_size));
            (job.slot, job.gaps, job.file_path) =
                (done.slot, done.gaps, Some(format.file_name().into()));
        })
    }

    async fn share_until_cancelled(&self, running: &Running, id: &str) {
        let Some(redis) = &self.redis else { return std::future::pending().await };
        while redis.run("get", cmd("EXISTS").arg(cancel_key(id))).await != Some(true) {
            sleep(SHARE_EVERY).await;
            self.share(&running.record().job).await;
        }
    }

    /// Asks the replica that has a job to cancel it, and waits a while. Returns whether it could ask.
    pub(super) async fn cancel_elsewhere(&self, id: &str) -> bool {
        let Some(redis) = &self.redis else { return false };
        let mut command = cmd("SETEX");
        command.arg(cancel_key(id)).arg(FAILED_LIFE.as_secs()).arg(1);
        let is_asked = redis.run::<()>("set", &command).await.is_some();
        for _ in 0..CANCEL_ROUNDS {
            if self.shared(id).await.is_some_and(|job| !job.has_ended()) {
                sleep(SHARE_EVERY).await;
            }
        }
        is_asked
    }
}
