//! Links to a job's files, which need no key, cannot be made up, and expire with the files.

use std::path::PathBuf;

use http::StatusCode;
use ring::hmac::{self, HMAC_SHA256, Key};
use serde::Deserialize;
use tokio::task::block_in_place;
use utoipa::IntoParams;

use super::record::{Folder, MANIFEST, Record, Time};
use super::{Exports, Job, NO_SUCH_JOB};
use crate::http::Failure;

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Signed {
    expires: i64,
    signature: String,
}

/// Whether a path is that of a file, which its signature guards in place of a key.
pub(crate) fn is_download(path: &str) -> bool {
    path.strip_prefix("/exports/").is_some_and(|rest| rest.split('/').count() == 2)
}

fn unsigned(id: &str, name: &str, expires: i64) -> String {
    format!("/exports/{id}/{name}?expires={expires}")
}

impl Exports {
    fn key(&self, record: &Record) -> Key {
        let secret = self.settings.secret.as_ref().map_or(&record.secret[..], String::as_bytes);
        Key::new(HMAC_SHA256, secret)
    }

    /// A job with its links, if it has a file.
    pub(super) fn told(&self, record: &Record) -> Job {
        let Record { job, .. } = record;
        let link = |name: &str| {
            let link = unsigned(&job.id, name, job.expires_at?.seconds());
            let signature = hex::encode(hmac::sign(&self.key(record), link.as_bytes()));
            Some(format!("{link}&signature={signature}"))
        };
        let name = job.file_path.as_deref();
        let (download_url, manifest_url) = (name.and_then(link), name.and_then(|_| link(MANIFEST)));
        Job { download_url, manifest_url, ..job.clone() }
    }

    /// The file that a link leads to.
    pub(super) async fn follow(
        &self,
        id: &str,
        name: &str,
        link: Signed,
    ) -> Result<PathBuf, Failure> {
        let not_here = |why: &str| Failure::new(StatusCode::NOT_FOUND, why);
        let folder = Folder::of(&self.root, id).ok_or_else(|| not_here(NO_SUCH_JOB))?;
        if (1..Time::now().seconds()).contains(&link.expires) {
            return Err(Failure::new(StatusCode::GONE, "this link has expired"));
        }
        let Some(record) = block_in_place(|| folder.read())? else {
            let elsewhere = "another replica has this file: give them all one `exports.path`";
            return Err(not_here(self.shared(id).await.map_or(NO_SUCH_JOB, |_| elsewhere)));
        };
        let (signed, signature) = (unsigned(id, name, link.expires), hex::decode(link.signature));
        if hmac::verify(&self.key(&record), signed.as_bytes(), &signature.unwrap_or_default())
            .is_err()
        {
            let why = "this link is not signed: use the job's `downloadUrl`, whole";
            return Err(Failure::new(StatusCode::FORBIDDEN, why));
        }
        let is_there = record.job.file_path.is_some_and(|own| [&*own, MANIFEST].contains(&name));
        let gone = || Failure::new(StatusCode::GONE, "this file has been deleted");
        is_there.then(|| folder.file(name)).ok_or_else(gone)
    }
}
