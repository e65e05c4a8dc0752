//! Goes over all jobs: takes up those that nobody holds, and deletes what is expired or too much.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use slotflow_chain::describe;
use slotflow_sinks::DiskError;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::Exports;
use super::record::{Folder, Record, Status};

const EVERY: Duration = Duration::from_secs(60);
/// Past their cap, files are deleted down to this share of it.
const ROOMY: f64 = 0.8;

fn warn(error: DiskError) {
    tracing::warn!("cannot look after an export: {}", describe(&error));
}

impl Exports {
    /// Sweeps until `stop` is cancelled, and then leaves each job as the next start should find it.
    pub(crate) async fn keep(self: Arc<Self>, stop: CancellationToken) {
        while !stop.is_cancelled() {
            self.sweep().await;
            stop.run_until_cancelled(tokio::time::sleep(EVERY.min(self.settings.life))).await;
        }
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// It is boxed because the jobs that it starts call it in turn.
    pub(super) fn sweep(self: &Arc<Self>) -> BoxFuture<'_, ()> {
        async move {
            let mut completed = Vec::new();
            for folder in
                block_in_place(|| Folder::all(&self.root)).map_err(warn).unwrap_or_default()
            {
                let Ok(Some(record)) = block_in_place(|| self.tend(&folder)).map_err(warn) else {
                    continue;
                };
                // Redis may have been down when it ended, or have lost it since.
                self.share(&self.told(&record)).await;
                completed.extend(record.job.file_size.map(|size| (record, folder, size)));
            }
            _ = self.keep_within_cap(completed).await.map_err(warn);
        }
        .boxed()
    }

    /// Does what is due for one job. Gives its record if it has ended and not expired.
    pub(super) fn tend(self: &Arc<Self>, folder: &Folder) -> Result<Option<Record>, DiskError> {
        match folder.read()? {
            Some(record) if record.job.has_expired() => folder.remove()?,
            Some(record) if record.job.has_ended() => {
                return folder.remove_scratch().map(|()| Some(record));
            }
            Some(_) => {
                // It may have ended between the reading and the locking.
                if let Some(lock) = folder.lock()?
                    && let Some(record) = folder.read()?.filter(|it| !it.job.has_ended())
                {
                    self.start(folder.clone(), record, Some(lock));
                }
            }
            None => {}
        }
        Ok(None)
    }

    async fn keep_within_cap(
        &self,
        mut files: Vec<(Record, Folder, u64)>,
    ) -> Result<(), DiskError> {
        let (cap, mut total) = (self.settings.max_total, files.iter().map(|it| it.2).sum::<u64>());
        let goal = if total > cap { (cap as f64 * ROOMY) as u64 } else { cap };
        files.sort_by_key(|(record, ..)| record.job.completed_at);
        // The newest stays: its client has had no time to fetch it.
        files.pop();
        for (record, folder, size) in files {
            if total > goal {
                let why = format!("its file was deleted, to keep all exports within {cap} bytes");
                self.withdraw(&folder, record, Status::Failed, Some(why)).await?;
                total -= size;
            }
        }
        Ok(())
    }
}
