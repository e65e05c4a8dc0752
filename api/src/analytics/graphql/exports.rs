//! GraphQL's mutations, which begin and cancel exports, and the types of those.

use std::sync::Arc;

use async_graphql::{Context, Enum, ID, InputObject, Object, Result, SimpleObject};
use http::StatusCode;
use serde_json::json;
use slotflow_query::analytics::dataset;
use slotflow_query::export::{self, Preprocessing, Request, Sampling, Splits};

use super::inputs::{BigInt, TransactionFilters};
use crate::analytics::session::{Refusal, Session};
use crate::exports::{Job, Status};
use crate::http::Failure;

pub(super) struct Mutation;

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
#[graphql(remote = "slotflow_sinks::export::Format")]
enum ExportFormat {
    Csv,
    Jsonl,
    Parquet,
}

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
#[graphql(remote = "export::Strategy")]
enum SamplingStrategy {
    /// Takes whole transactions, or whole values of `column`.
    Random,
    /// Takes the same share of the rows of each protocol, or of each value of `column`.
    Stratified,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Enum)]
#[graphql(remote = "export::SplitBy")]
enum SplitBy {
    /// Training comes first, then validation, and the test last.
    #[default]
    Time,
    /// All the rows of a value of `column` are in one split.
    Hash,
}

#[derive(InputObject)]
struct SamplingConfig {
    strategy: SamplingStrategy,
    rate: f64,
    column: Option<String>,
}

/// The first share that is left out has the rest.
#[derive(InputObject)]
struct DataSplits {
    train: Option<f64>,
    test: Option<f64>,
    val: Option<f64>,
    by: Option<SplitBy>,
    column: Option<String>,
    /// The seconds after the end of a split whose rows are left out.
    embargo: Option<u32>,
}

/// Both are fitted to the training split alone.
#[derive(InputObject)]
struct PreprocessingConfig {
    normalize: Option<Vec<String>>,
    one_hot_encode: Option<Vec<String>>,
}

#[derive(InputObject)]
struct Training {
    format: ExportFormat,
    sampling: Option<SamplingConfig>,
    splits: Option<DataSplits>,
    preprocessing: Option<PreprocessingConfig>,
    seed: Option<u32>,
}

#[derive(InputObject)]
struct ExportConfig {
    filters: TransactionFilters,
    columns: Vec<String>,
    #[graphql(flatten)]
    training: Training,
}

#[derive(InputObject)]
struct QueryExportConfig {
    sql: String,
    columns: Option<Vec<String>>,
    #[graphql(flatten)]
    training: Training,
}

#[derive(SimpleObject)]
pub(super) struct ExportJob {
    id: ID,
    status: Status,
    /// From 0 to 100.
    progress: Option<f64>,
    row_count: Option<BigInt>,
    file_size: Option<BigInt>,
    /// The file's name.
    file_path: Option<String>,
    download_url: Option<String>,
    manifest_url: Option<String>,
    error: Option<String>,
    /// The finalized slot that the file is right for.
    slot: Option<BigInt>,
    /// The first and last of each run of slots that it asked for and history lacks.
    gaps: Vec<Vec<BigInt>>,
    created_at: String,
    updated_at: String,
    completed_at: Option<String>,
    expires_at: Option<String>,
}

#[Object]
impl Mutation {
    /// Begins an export of the records that meet some filters.
    async fn export_dataset(
        &self,
        context: &Context<'_>,
        config: ExportConfig,
    ) -> Result<ExportJob> {
        let ExportConfig { filters, columns, training } = config;
        let mut request = training.request(String::new(), Some(columns));
        if let Some(Sampling { strategy, column, .. }) = &mut request.sampling {
            let is_random = *strategy == export::Strategy::Random;
            column.get_or_insert(if is_random { "signature" } else { "protocol_name" }.into());
        }
        let sampled = request.sampling.iter().flat_map(|it| &it.column);
        let split = request.splits.iter().flat_map(|it| &it.column);
        let names = request.columns.iter().flatten().chain(sampled).chain(split);
        let names: Vec<_> = names.map(String::as_str).collect();
        let sql = dataset(&filters.resolve(false)?, &names);
        request.sql = sql.map_err(|why| Refusal::Input("columns", why))?;
        submit(context, request).await
    }

    /// Begins an export of any SQL query.
    async fn export_query(
        &self,
        context: &Context<'_>,
        config: QueryExportConfig,
    ) -> Result<ExportJob> {
        submit(context, config.training.request(config.sql, config.columns)).await
    }

    /// Stops a job, or deletes the file of one that has completed.
    async fn cancel_export(&self, context: &Context<'_>, id: ID) -> Result<Option<ExportJob>> {
        let cancelled = async { session(context).services.exports()?.cancel(&id).await };
        Ok(cancelled.await.map_err(query_error)?.map(Into::into))
    }
}

fn session<'c>(context: &'c Context<'_>) -> &'c Session {
    context.data_unchecked::<Arc<Session>>()
}

fn query_error(failure: Failure) -> Refusal {
    Refusal::Limit("EXPORT_JOB_QUERY_ERROR", failure.why, json!({}))
}

pub(super) async fn job(context: &Context<'_>, id: &str) -> Result<Option<ExportJob>> {
    let found = async { session(context).services.exports()?.job(id).await };
    Ok(found.await.map_err(query_error)?.map(Into::into))
}

async fn submit(context: &Context<'_>, request: Request) -> Result<ExportJob> {
    let Session { services, meter, .. } = session(context);
    let refusal = |Failure { status, why }| match status {
        StatusCode::BAD_REQUEST => Refusal::Input("config", why),
        _ => Refusal::Limit("EXPORT_JOB_CREATION_ERROR", why, json!({})),
    };
    let job = async { services.exports()?.submit(request, meter).await };
    Ok(job.await.map_err(refusal)?.into())
}

impl Training {
    fn request(self, sql: String, columns: Option<Vec<String>>) -> Request {
        let sampling = |SamplingConfig { strategy, rate, column }| Sampling {
            strategy: strategy.into(),
            rate,
            column,
        };
        let splits = |DataSplits { train, test, val, by, column, embargo }| {
            let (by, embargo) = (by.unwrap_or_default().into(), embargo.unwrap_or(0));
            Splits { train, test, val, by, column, embargo }
        };
        let preprocessing = |PreprocessingConfig { normalize, one_hot_encode }| Preprocessing {
            normalize: normalize.unwrap_or_default(),
            one_hot_encode: one_hot_encode.unwrap_or_default(),
        };
        Request {
            sql,
            format: self.format.into(),
            columns,
            sampling: self.sampling.map(sampling),
            splits: self.splits.map(splits),
            preprocessing: self.preprocessing.map(preprocessing),
            seed: self.seed.unwrap_or(0),
            slots: None,
        }
    }
}

impl From<Job> for ExportJob {
    fn from(job: Job) -> Self {
        let whole = |number: u64| BigInt(number.into());
        Self {
            id: job.id.into(),
            status: job.status,
            progress: Some(job.progress),
            row_count: job.row_count.map(whole),
            file_size: job.file_size.map(whole),
            file_path: job.file_path,
            download_url: job.download_url,
            manifest_url: job.manifest_url,
            error: job.error,
            slot: job.slot.map(whole),
            gaps: job
                .gaps
                .into_iter()
                .map(|(first, last)| vec![whole(first), whole(last)])
                .collect(),
            created_at: job.created_at.into(),
            updated_at: job.updated_at.into(),
            completed_at: job.completed_at.map(Into::into),
            expires_at: job.expires_at.map(Into::into),
        }
    }
}
