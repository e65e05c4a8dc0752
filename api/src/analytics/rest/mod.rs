//! The routes under `/api/v1`.

mod call;
mod replies;
pub(super) mod sql;

use std::sync::Arc;

use http::StatusCode;
use itertools::Itertools;
use serde::Serialize;
use slotflow_query::analytics::{
    Dimension, Filters, Group, Key, Measure, Metric, Question, Rows, Shape,
};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use self::call::{
    Buckets, Call, Granularity, Level, Listing, Narrowing, Problem, required, within,
};
use self::replies::{
    Counted, Data, Dates, Fees, Listed, Number, Overview, Point, ProtocolStats, Row,
};
use super::session::{Asker, Session, Stats, figure};
use super::{day_of, day_text, time_text};
use crate::http::{Failure, body};

const MOST_ROWS: usize = 1000;
const MOST_SKIPPED: usize = 99_000;
const MOST_PROTOCOLS: usize = 10;

pub(super) fn routes(session: BoxedFilter<(Arc<Session>,)>) -> BoxedFilter<(Response,)> {
    let (calls, get) = (call::calls(session.clone()), warp::get().and(call::calls(session)));
    [
        warp::path!("transactions").and(get.clone()).then(transactions).boxed(),
        warp::path!("transactions" / String).and(get.clone()).then(transaction).boxed(),
        warp::path!("analytics" / "protocols").and(get.clone()).then(protocols).boxed(),
        warp::path!("analytics" / "time-series").and(get.clone()).then(time_series).boxed(),
        warp::path!("analytics" / "fees").and(get.clone()).then(fees).boxed(),
        warp::path!("stats").and(get).then(stats).boxed(),
    ]
    .into_iter()
    .fold(
        warp::path!("query")
            .and(warp::post())
            .and(calls)
            .and(body(sql::LARGEST))
            .then(sql::query)
            .boxed(),
        |all, route| all.or(route).unify().boxed(),
    )
    .map(Reply::into_response)
    .boxed()
}

impl Asker<'_> {
    fn reply(&self, data: impl Serialize) -> Response {
        warp::reply::json(&Data { data, note: self.note(|note| note.clone()) }).into_response()
    }

    async fn rows(&self, filters: Filters, rows: Rows) -> Result<Vec<Row>, Problem> {
        let reply = self.ask(&Question { filters, shape: Shape::Rows(rows) }, None).await?;
        Ok(reply.outcome.rows().iter().map(Row::from).collect())
    }

    /// The start of each bucket that has records, in order, and how many.
    async fn series(
        &self,
        filters: &Filters,
        by: Dimension,
    ) -> Result<Vec<(u64, Number)>, Problem> {
        let point = |group: &Group| match group.keys[..] {
            [Key::Number(time)] => Some((time, Number::of(group, Metric::Count))),
            _ => None,
        };
        let counts = self.counts(filters, by).await?;
        Ok(counts.groups().iter().filter_map(point).sorted_by_key(|(time, _)| *time).collect())
    }
}

/// Records, the newest first
#[utoipa::path(get, path = "/api/v1/transactions", params(Narrowing, Listing, Level), responses((status = 200, body = Listed), Failure))]
async fn transactions(mut call: Call) -> Result<Response, Problem> {
    let mut filters = call.take::<Narrowing>()?.filters()?;
    let (Listing { program_id, signature, limit, offset }, asker) = (call.take()?, call.asker()?);
    filters.programs.extend(program_id.map(|text| text.trim().into()));
    filters.signatures.extend(signature.map(|text| text.trim().into()));
    let limit = within("limit", limit.unwrap_or(100), 1, MOST_ROWS)?;
    let offset = within("offset", offset.unwrap_or(0), 0, MOST_SKIPPED)?;
    let data = asker.rows(filters, Rows { skip: offset, take: limit, ..Rows::default() }).await?;
    let (count, note) = (data.len(), asker.note(|note| note.clone()));
    Ok(warp::reply::json(&Listed { data, count, limit, offset, note }).into_response())
}

/// A transaction's first record
#[utoipa::path(get, path = "/api/v1/transactions/{signature}", params(("signature" = String, Path), Level), responses((status = 200, body = Data<Row>), Failure))]
async fn transaction(signature: String, mut call: Call) -> Result<Response, Problem> {
    let (asker, filters) =
        (call.asker()?, Filters { signatures: [signature].into(), ..Filters::default() });
    let row =
        asker.rows(filters, Rows { is_ascending: true, take: 1, ..Rows::default() }).await?.pop();
    let missing = || Failure::new(StatusCode::NOT_FOUND, "Transaction not found").into_response();
    Ok(row.map_or_else(missing, |row| asker.reply(row)))
}

/// The totals of a protocol. `protocol_name` is required
#[utoipa::path(get, path = "/api/v1/analytics/protocols", params(Narrowing, Level), responses((status = 200, body = Data<ProtocolStats>), Failure))]
async fn protocols(mut call: Call) -> Result<Response, Problem> {
    let (given, asker) = (call.take::<Narrowing>()?, call.asker()?);
    let protocol_name = required("protocol_name", &given.protocol_name)?.clone();
    let Stats { total, programs } = asker.stats(&given.filters()?).await?;
    Ok(asker.reply(ProtocolStats {
        protocol_name,
        total_transactions: Number::of(&total, Metric::TransactionCount),
        total_fees: Number::of(&total, Metric::Sum(Measure::Fee)),
        total_compute_units: Number::of(&total, Metric::Sum(Measure::ComputeUnits)),
        average_fee: Number::of(&total, Metric::Avg(Measure::Fee)),
        average_compute_units: Number::of(&total, Metric::Avg(Measure::ComputeUnits)),
        unique_programs: programs,
        date_from: given.date_from,
        date_to: given.date_to,
    }))
}

/// The records in each hour or day that has any. Both dates are required
#[utoipa::path(get, path = "/api/v1/analytics/time-series", params(Narrowing, Buckets, Level), responses((status = 200, body = Data<Vec<Point>>), Failure))]
async fn time_series(mut call: Call) -> Result<Response, Problem> {
    let (given, Buckets { granularity }, asker) =
        (call.take::<Narrowing>()?, call.take()?, call.asker()?);
    required("date_from", &given.date_from).and(required("date_to", &given.date_to))?;
    let (by, text): (_, fn(u64) -> String) = match granularity {
        Some(Granularity::Day) => (Dimension::Date, |time| day_text(day_of(time))),
        None | Some(Granularity::Hour) => (Dimension::CalendarHour, time_text),
    };
    let series = asker.series(&given.filters()?, by).await?.into_iter();
    Ok(asker
        .reply(series.map(|(time, value)| Point { timestamp: text(time), value }).collect_vec()))
}

/// Figures of the fees, which take each transaction once
#[utoipa::path(get, path = "/api/v1/analytics/fees", params(Narrowing, Level), responses((status = 200, body = Data<Fees>), Failure))]
async fn fees(mut call: Call) -> Result<Response, Problem> {
    use Metric::{Avg, Max, Min, Percentile, Sum};
    let (filters, asker, fee) = (call.take::<Narrowing>()?.filters()?, call.asker()?, Measure::Fee);
    let metrics = [
        Min(fee),
        Max(fee),
        Avg(fee),
        Percentile(50, fee),
        Percentile(95, fee),
        Percentile(99, fee),
        Sum(fee),
    ];
    let total = asker.total(&filters, &metrics).await?;
    let [min_fee, max_fee, avg_fee, median_fee, p95_fee, p99_fee, total_fees] =
        metrics.map(|metric| Number::of(&total, metric));
    Ok(asker.reply(Fees { min_fee, max_fee, avg_fee, median_fee, p95_fee, p99_fee, total_fees }))
}

/// The totals of all history
#[utoipa::path(get, path = "/api/v1/stats", params(Level), responses((status = 200, body = Data<Overview>), Failure))]
async fn stats(mut call: Call) -> Result<Response, Problem> {
    let (asker, all) = (call.asker()?, Filters::default());
    let transactions = async |success: Option<bool>| {
        let total = asker
            .total(&Filters { success, ..Filters::default() }, &[Metric::TransactionCount])
            .await;
        total.map(|total| Number::of(&total, Metric::TransactionCount))
    };
    let (days, protocols) = (
        asker.series(&all, Dimension::Date).await?,
        asker.counts(&all, Dimension::Protocol).await?,
    );
    let [from, to] = [days.first(), days.last()]
        .map(|it| it.map(|it| day_text(day_of(it.0))).unwrap_or_default());
    let count = |group: &Group| figure(group, Metric::Count).real();
    let busiest = protocols
        .groups()
        .iter()
        .sorted_by(|a, b| count(b).total_cmp(&count(a)).then(a.keys.cmp(&b.keys)));
    let counted =
        |it: &Group| Counted { name: it.keys[0].clone(), count: Number::of(it, Metric::Count) };
    let protocols = busiest.take(MOST_PROTOCOLS).map(counted).collect();
    let (total_transactions, total_failed_transactions) =
        (transactions(None).await?, transactions(Some(false)).await?);
    Ok(asker.reply(Overview {
        total_transactions,
        total_failed_transactions,
        date_range: Dates { from, to },
        protocols,
    }))
}
