//! What one request costs its client. It spends a minute's budget divided by its tier's limit.
//!
//! Every request pays for the cheapest tier first, and the rest when its score is known. At its end
//! that is raised to what its time comes to, also if its client has left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, SecondsFormat};
use http::HeaderName;
use parking_lot::Mutex;
use serde_json::json;
use warp::reply::Response;

use super::budgets::{Balance, WHOLE};
use super::{Client, Guard, too_many_requests};

/// The score that each tier is below, and its name. The last takes all else that is allowed.
const TIERS: [(f64, &str); 5] = [
    (50.0, "cost50"),
    (100.0, "cost100"),
    (200.0, "cost200"),
    (500.0, "cost500"),
    (f64::MAX, "cost1000"),
];
const SCORE_OF_A_SECOND: f64 = 100.0;
/// In the cheapest tier, this many requests for account history cost as much as one other.
const LOOKUPS_IN_ONE: u64 = 5;
const MOST_AT_ONCE: usize = 64;
const LONGEST_LOGGED: usize = 2000;

/// How much may be asked.
#[derive(Debug, Clone)]
pub struct Limits {
    /// The requests that a client may make in a minute at each tier, unless there is no limit.
    pub per_minute: Option<[u32; TIERS.len()]>,
    /// The exports that a client may begin in an hour, if there is a limit on requests.
    pub exports_per_hour: u32,
    /// The highest score of a request.
    pub complexity: f64,
    /// How deep a GraphQL query may go.
    pub depth: usize,
    /// The bytes that the process may have.
    pub memory: u64,
    /// Past this much of them, queries are refused.
    pub memory_percent: f64,
}

pub(crate) struct Meter {
    guard: Arc<Guard>,
    client: Client,
    is_lookup: bool,
    bill: Mutex<Bill>,
}

#[derive(Default)]
struct Bill {
    score: f64,
    paid: u64,
    /// As it was last seen, or when it fell short.
    balance: Option<Balance>,
    query: String,
    /// The seconds until it could have the export that it was refused.
    export_wait: Option<u64>,
}

/// To two decimals.
pub(crate) fn rounded(score: f64) -> f64 {
    (score * 100.0).round() / 100.0
}

fn tier(score: f64) -> usize {
    TIERS.iter().position(|(end, _)| score < *end).unwrap_or(TIERS.len() - 1)
}

pub(crate) fn tier_name(score: f64, limits: &Limits) -> &'static str {
    if score > limits.complexity { "too_complex" } else { TIERS[tier(score)].1 }
}

impl Meter {
    pub(super) fn new(guard: Arc<Guard>, client: Client, is_lookup: bool) -> Self {
        Self { guard, client, is_lookup, bill: Mutex::default() }
    }

    pub(crate) fn score(&self) -> f64 {
        rounded(self.bill.lock().score)
    }

    /// Adds to its score, and returns the sum.
    pub(crate) fn add(&self, score: f64) -> f64 {
        let mut bill = self.bill.lock();
        bill.score += score;
        bill.score
    }

    /// Says what it asks, for the log of slow queries.
    pub(crate) fn describe(&self, query: &str) {
        self.bill.lock().query = query[..query.floor_char_boundary(LONGEST_LOGGED)].into();
    }

    pub(super) fn query(&self) -> String {
        self.bill.lock().query.clone()
    }

    fn limit(&self) -> Option<u64> {
        let limits = self.guard.services.limits.per_minute.filter(|_| !self.client.is_admin)?;
        let tier = tier(self.score());
        Some(u64::from(limits[tier]) * if self.is_lookup && tier == 0 { LOOKUPS_IN_ONE } else { 1 })
    }

    /// Pays what its score so far comes to. Returns whether it may go on.
    pub(crate) async fn pay(&self, is_debt: bool) -> bool {
        let Some(price) = self.limit().map(price_at) else { return true };
        let due = {
            let mut bill = self.bill.lock();
            let due = price.saturating_sub(bill.paid);
            bill.paid += due;
            due
        };
        if due > 0 {
            let balance = self.guard.budgets.spend(self.client, due, is_debt).await;
            let mut bill = self.bill.lock();
            bill.balance =
                bill.balance.take().filter(|before| !before.is_granted).or(Some(balance));
        }
        self.bill.lock().balance.as_ref().is_none_or(|balance| balance.is_granted)
    }

    /// Returns whether it may begin an export. If not, its reply is replaced by a refusal.
    pub(crate) async fn pay_for_export(&self) -> bool {
        if self.limit().is_none() {
            return true;
        }
        let price = price_at(self.guard.services.limits.exports_per_hour.into());
        let balance = self.guard.export_budgets.spend(self.client, price, false).await;
        let wait = (!balance.is_granted).then(|| balance.room_at(price) - balance.now);
        self.bill.lock().export_wait = wait;
        balance.is_granted
    }

    /// Pays for work that has gone on for so long, as soon as the budget allows.
    pub(crate) async fn pay_again(&self, time: Duration) {
        self.add(time.as_secs_f64() * SCORE_OF_A_SECOND);
        while let Some(price) = self.limit().map(price_at)
            && !self.guard.budgets.spend(self.client, price, false).await.is_granted
        {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// For as long as this is held, the request goes on: it counts as running, and pays for the time.
    pub(crate) fn linger(self: &Arc<Self>) -> impl Send + Sync + use<> {
        (self.guard.budgets.account(self.client), Clock(Some((self.clone(), Instant::now()))))
    }

    /// The reply of `work` with the limit's headers, or a refusal.
    pub(super) async fn around(self: &Arc<Self>, work: impl Future<Output = Response>) -> Response {
        if self.limit().is_none() {
            return work.await;
        }
        // The list of accounts holds it too.
        let account = self.guard.budgets.account(self.client);
        let is_crowded = Arc::strong_count(&account) > MOST_AT_ONCE + 1;
        let mut response = Response::default();
        if self.pay(false).await && !is_crowded {
            let mut clock = Clock(Some((self.clone(), Instant::now())));
            response = work.await;
            clock.stop();
            self.pay(true).await;
        }
        let (score, limit) = (self.score(), self.limit().unwrap_or(0));
        let (price, balance) =
            (price_at(limit), self.bill.lock().balance.take().unwrap_or_default());
        let (left, reset) = (WHOLE.saturating_sub(balance.used()) / price, balance.room_at(price));
        if !balance.is_granted || is_crowded {
            let tier = TIERS[tier(score)].1;
            metrics::counter!("rate_limit_hits_total", "tier" => tier).increment(1);
            let (why, seconds) = match balance.is_granted {
                true => (format!("this client already has {MOST_AT_ONCE} queries running"), 1),
                false => {
                    (format!("the limit is {limit} such requests a minute"), reset - balance.now)
                }
            };
            let details = json!({
                "code": "RATE_LIMIT_EXCEEDED", "complexity": score, "limit": limit,
                "used": limit.saturating_sub(left), "tier": tier,
            });
            response = too_many_requests(&why, details, seconds);
        } else if let Some(seconds) = self.bill.lock().export_wait {
            metrics::counter!("rate_limit_hits_total", "tier" => "export").increment(1);
            let limit = self.guard.services.limits.exports_per_hour;
            let details = json!({"code": "RATE_LIMIT_EXCEEDED", "limit": limit, "used": limit, "tier": "export"});
            response = too_many_requests(
                &format!("the limit is {limit} exports an hour"),
                details,
                seconds,
            );
        }
        let reset = DateTime::from_timestamp_secs(reset as i64).unwrap_or_default();
        let reset = reset.to_rfc3339_opts(SecondsFormat::Millis, true);
        response.headers_mut().extend([
            (HeaderName::from_static("x-ratelimit-limit"), limit.into()),
            (HeaderName::from_static("x-ratelimit-remaining"), left.into()),
            (
                HeaderName::from_static("x-ratelimit-reset"),
                reset.try_into().expect("it is printable"),
            ),
        ]);
        response
    }
}

/// Times a request's work.
struct Clock(Option<(Arc<Meter>, Instant)>);

impl Clock {
    fn stop(&mut self) -> Option<Arc<Meter>> {
        let (meter, start) = self.0.take()?;
        let of_time = start.elapsed().as_secs_f64() * SCORE_OF_A_SECOND;
        // A refusal names the score that was refused.
        if meter.bill.lock().balance.as_ref().is_none_or(|balance| balance.is_granted) {
            meter.add((of_time - meter.score()).max(0.0));
        }
        Some(meter)
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        if let Some(meter) = self.stop() {
            tokio::spawn(async move { meter.pay(true).await });
        }
    }
}

fn price_at(limit: u64) -> u64 {
    WHOLE.checked_div(limit).unwrap_or(WHOLE + 1)
}
