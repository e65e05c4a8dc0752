//! GraphQL's root fields.

use std::sync::Arc;
use std::time::Instant;

use async_graphql::{Context, ID, Object, Result};
use itertools::Itertools;
use metrics::{counter, histogram};
use serde_json::json;
use slotflow_query::analytics::{
    Dimension, Filters, Grouping, Key, Measure, Metric, Question, Rows, Shape,
};

use super::exports::{self, ExportJob};
use super::inputs::{
    self, BigInt, Commitment, Date, GroupByDimension, PaginationInput, Signature, SortInput,
    TimeBucket, TransactionFilters,
};
use super::outputs::{
    AggregationMetric, FailedTransaction, FailedTransactionConnection, ProtocolStats,
    QueryComplexity, TimeSeriesPoint, Transaction, TransactionConnection,
};
use crate::analytics::pages::{GroupOrder, Page, Paging};
use crate::analytics::session::{Asker, Refusal, Session, Stats, figure};
use crate::analytics::{day_of, day_text, time_text};
use crate::guard::{rounded, tier_name};

/// With more records than this, a query must say how many it wants.
const MOST_UNPAGED: u64 = 10_000;
const POINT_BYTES: usize = 150;

pub(super) struct Query;

/// The arguments of a field that gives pages.
struct Listing {
    filters: TransactionFilters,
    is_for_failed: bool,
    grouping: Option<Grouping>,
    sort: Option<SortInput>,
    pagination: PaginationInput,
}

#[Object]
#[expect(clippy::too_many_arguments, reason = "they are the schema's")]
impl Query {
    /// Records, or with `groupBy` or `metrics`, groups of them.
    async fn transactions(
        &self,
        context: &Context<'_>,
        filters: Option<TransactionFilters>,
        group_by: Option<Vec<GroupByDimension>>,
        metrics: Option<Vec<AggregationMetric>>,
        sort: Option<SortInput>,
        pagination: Option<PaginationInput>,
        commitment: Option<Commitment>,
    ) -> Result<TransactionConnection> {
        let (filters, pagination) = (filters.unwrap_or_default(), pagination.unwrap_or_default());
        let grouping = inputs::grouping(group_by, metrics);
        let listing = Listing { filters, is_for_failed: false, grouping, sort, pagination };
        let asker = asker(context, commitment);
        asker.measured(context, listing.page(context, asker)).await.map(Into::into)
    }

    /// The same, of transactions that failed on chain.
    async fn failed_transactions(
        &self,
        context: &Context<'_>,
        filters: TransactionFilters,
        group_by: Option<Vec<GroupByDimension>>,
        metrics: Option<Vec<AggregationMetric>>,
        sort: Option<SortInput>,
        pagination: Option<PaginationInput>,
        commitment: Option<Commitment>,
    ) -> Result<FailedTransactionConnection> {
        let (grouping, pagination) =
            (inputs::grouping(group_by, metrics), pagination.unwrap_or_default());
        let listing = Listing { filters, is_for_failed: true, grouping, sort, pagination };
        let asker = asker(context, commitment);
        asker.measured(context, listing.page(context, asker)).await.map(Into::into)
    }

    /// A point for each bucket, group and metric, from the earliest. Empty buckets are left out.
    async fn time_series(
        &self,
        context: &Context<'_>,
        filters: Option<TransactionFilters>,
        bucket_by: TimeBucket,
        metrics: Option<Vec<AggregationMetric>>,
        group_by: Option<Vec<GroupByDimension>>,
        commitment: Option<Commitment>,
    ) -> Result<Vec<TimeSeriesPoint>> {
        let listed = metrics.iter().flatten().map(|&it| Metric::from(it));
        let listed = listed.pad_using(1, |_| Metric::Count).unique().collect_vec();
        let mut grouping =
            inputs::grouping(group_by, metrics).unwrap_or(Grouping::total([Metric::Count]));
        let (labelled, bucket) = (grouping.by.clone(), Dimension::from(bucket_by));
        grouping.by = [bucket].into_iter().chain(grouping.by).unique().collect();
        let (by, asker) = (grouping.by.clone(), asker(context, commitment));
        let filters = filters.unwrap_or_default().resolve(false)?;
        let outcome = asker.measured(context, asker.groups(&filters, grouping)).await?;
        asker.session.reserve(outcome.groups().len() * listed.len() * POINT_BYTES)?;
        let mut points = Vec::new();
        for group in outcome.groups().iter().sorted_by_key(|group| &group.keys) {
            let Key::Number(time) = group.keys[0] else { continue };
            let key_of =
                |wanted: &Dimension| by.iter().zip(&group.keys).find(|(own, _)| *own == wanted);
            let values: String =
                labelled.iter().filter_map(key_of).map(|(&by, key)| label(by, key) + ":").collect();
            points.extend(listed.iter().map(|&metric| TimeSeriesPoint {
                timestamp: time_text(time),
                value: figure(group, metric).real(),
                label: Some(format!("{values}{metric}")),
            }));
        }
        Ok(points)
    }

    /// The totals of the records that meet the filters.
    async fn protocol_stats(
        &self,
        context: &Context<'_>,
        filters: TransactionFilters,
        commitment: Option<Commitment>,
    ) -> Result<ProtocolStats> {
        let names = filters
            .protocols
            .iter()
            .flatten()
            .map(String::as_str)
            .pad_using(1, |_| "all")
            .join(",");
        let (filters, asker) = (filters.resolve(false)?, asker(context, commitment));
        let Stats { total, programs } = asker.measured(context, asker.stats(&filters)).await?;
        Ok(ProtocolStats {
            protocol_name: names,
            total_transactions: figure(&total, Metric::TransactionCount).into(),
            total_fees: figure(&total, Metric::Sum(Measure::Fee)).into(),
            total_compute_units: figure(&total, Metric::Sum(Measure::ComputeUnits)).into(),
            average_fee: figure(&total, Metric::Avg(Measure::Fee)).real(),
            average_compute_units: figure(&total, Metric::Avg(Measure::ComputeUnits)).real(),
            unique_programs: programs,
            date_from: filters.days.map(|(first, _)| Date(first)),
            date_to: filters.days.map(|(_, last)| Date(last)),
        })
    }

    /// A transaction's first record.
    async fn signature(
        &self,
        context: &Context<'_>,
        signature: Signature,
        commitment: Option<Commitment>,
    ) -> Result<Option<Transaction>> {
        let filters =
            Filters { signatures: [signature.0.trim().into()].into(), ..Filters::default() };
        let shape = Shape::Rows(Rows { is_ascending: true, take: 1, ..Rows::default() });
        let (question, asker) = (Question { filters, shape }, asker(context, commitment));
        let reply = asker.measured(context, asker.ask(&question, None)).await?;
        Ok(reply
            .outcome
            .rows()
            .first()
            .map(|record| FailedTransaction::from(record.clone()).into()))
    }

    /// How far an export is, unless there is none or it has expired.
    async fn export_job(&self, context: &Context<'_>, id: ID) -> Result<Option<ExportJob>> {
        exports::job(context, &id).await
    }

    /// What `transactions` would cost with these arguments.
    async fn query_complexity(
        &self,
        context: &Context<'_>,
        filters: TransactionFilters,
        group_by: Option<Vec<GroupByDimension>>,
        metrics: Option<Vec<AggregationMetric>>,
        commitment: Option<Commitment>,
    ) -> Result<QueryComplexity> {
        let page = Rows { take: Paging::from(PaginationInput::default()).size, ..Rows::default() };
        let shape = inputs::grouping(group_by, metrics).map_or(Shape::Rows(page), Shape::Groups);
        let (question, asker) =
            (Question { filters: filters.resolve(false)?, shape }, asker(context, commitment));
        let (analytics, snapshot) = asker.planner()?;
        let cost = asker
            .measured(context, async { Ok(analytics.price(snapshot, &question).await?) })
            .await?;
        let advice = cost.recommendations(asker.session.services.limits.complexity);
        Ok(QueryComplexity {
            score: rounded(cost.score()),
            base_cost: rounded(cost.base()),
            group_by_multiplier: cost.multiplier(),
            aggregation_cost: rounded(cost.aggregation()),
            estimated_rows: BigInt(cost.rows.into()),
            recommendations: Some(advice).filter(|advice| !advice.is_empty()),
        })
    }
}

fn asker<'c>(context: &'c Context<'_>, commitment: Option<Commitment>) -> Asker<'c> {
    Asker {
        session: context.data_unchecked::<Arc<Session>>(),
        commitment: commitment.unwrap_or_default().into(),
        name: &context.item.node.response_key().node,
    }
}

fn label(by: Dimension, key: &Key) -> String {
    match (by, key) {
        (Dimension::Date | Dimension::Week | Dimension::Month, &Key::Number(time)) => {
            day_text(day_of(time))
        }
        (_, Key::Number(number)) => number.to_string(),
        (_, Key::Text(text)) => text.clone(),
        (_, Key::Null) => String::new(),
    }
}

impl Asker<'_> {
    /// Adds a field's work to the metrics.
    async fn measured<T>(
        &self,
        context: &Context<'_>,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T> {
        let (start, query) = (Instant::now(), context.field().name().to_owned());
        let outcome = work.await;
        let (score, rows, is_cached) =
            self.note(|it| (it.complexity, it.rows, it.is_answered && it.cached));
        let tier = tier_name(score, &self.session.services.limits);
        let status = if outcome.is_err() {
            "error"
        } else if is_cached {
            "cached"
        } else {
            "success"
        };
        histogram!("graphql_query_duration_seconds", "query" => query.clone(), "complexity_tier" => tier).record(start.elapsed());
        histogram!("graphql_query_complexity_score", "query" => query.clone()).record(score);
        histogram!("graphql_query_estimated_rows", "query" => query.clone()).record(rows as f64);
        counter!("graphql_query_total", "query" => query, "status" => status).increment(1);
        Ok(outcome?)
    }
}

impl Listing {
    /// Also how many there are on all pages, if that is asked for.
    async fn page(
        self,
        context: &Context<'_>,
        asker: Asker<'_>,
    ) -> Result<(Page<FailedTransaction>, Option<u64>), Refusal> {
        let (filters, selected) = (self.filters.resolve(self.is_for_failed)?, context.look_ahead());
        let nodes = [selected.field("nodes"), selected.field("edges").field("node")];
        let wants = |name: &str| nodes.iter().any(|node| node.field(name).exists());
        let (has_size, paging) = (self.pagination.has_size(), Paging::from(self.pagination));
        if let Some(mut grouping) = self.grouping {
            grouping.with_error = wants("errorMessage");
            let order = self
                .sort
                .map_or(Ok((GroupOrder::Dimension(0), false)), |it| it.for_groups(&grouping.by))?;
            let (page, count) =
                asker.page_of_groups((filters, grouping.clone()), order, &paging).await?;
            return Ok((
                page.map(|group| FailedTransaction::of_group(group, &grouping)),
                Some(count as u64),
            ));
        }
        let (by, is_ascending) = self.sort.map_or(Ok((None, false)), SortInput::for_rows)?;
        let (analytics, snapshot) = asker.planner()?;
        if !has_size
            && let rows @ MOST_UNPAGED.. =
                analytics.matching(snapshot, &filters).await?.saturating_sub(1)
        {
            let why = format!(
                "more than {MOST_UNPAGED} records match: add pagination with `first` or `last`"
            );
            return Err(Refusal::Limit(
                "PAGINATION_REQUIRED",
                why,
                json!({"estimatedRows": rows + 1}),
            ));
        }
        let mut count = None;
        if selected.field("totalCount").exists() {
            let total = asker.total(&filters.stored_in(snapshot), &[Metric::Count]).await?;
            count = Some(BigInt::from(figure(&total, Metric::Count)).0 as u64);
        }
        let (with_data, with_logs) = (wants("rawData"), wants("logMessages"));
        let rows = Rows { by, is_ascending, with_data, with_logs, ..Rows::default() };
        Ok((asker.page_of_rows(filters, rows, &paging).await?.map(Into::into), count))
    }
}
