//! Who may ask how much, and what is cached. The environment fills in what the file does not say.

use std::fmt::Display;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use ipnet::IpNet;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use slotflow_api::{Access, Limits};
use slotflow_query::analytics::CacheSettings;
use slotflow_sinks::redis::Address;

use super::file::{File, OneOrMore};
use super::{flag, value};

const TIERS: [(&str, u32); 5] = [("50", 200), ("100", 100), ("200", 50), ("500", 20), ("1000", 10)];

pub struct Serving {
    pub access: Access,
    pub limits: Limits,
    pub cache: CacheSettings,
    pub redis: Option<Address>,
}

/// An address, or a range of them.
pub(super) struct Proxy(IpNet);

impl FromStr for Proxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let one = || text.parse::<IpAddr>().map(|address| address.to_canonical().into());
        text.parse()
            .or_else(|_| one())
            .map(Self)
            .or(Err("expected an IP address, or a range such as 10.0.0.0/8"))
    }
}

/// An environment variable, unless it is unset or empty.
pub(super) fn variable<T: FromStr<Err: Display>>(name: &str) -> anyhow::Result<Option<T>> {
    let text = std::env::var(name).ok().filter(|text| !text.trim().is_empty());
    let parse = |text: String| {
        text.trim().parse().map_err(|error| anyhow!("cannot use {name}={text}: {error}"))
    };
    text.map(parse).transpose()
}

fn positive(name: &str, default: f64) -> anyhow::Result<f64> {
    let number = variable(name)?.unwrap_or(default);
    ensure!(number > 0.0, "{name} must be above 0");
    Ok(number)
}

impl Serving {
    /// Takes its keys out of the file.
    pub(super) fn take(file: &mut File) -> anyhow::Result<Self> {
        let (admin_key, has_keys) = (value(file.admin_key.take()), file.api_keys.is_some());
        let api_keys = OneOrMore::values(file.api_keys.take());
        ensure!(admin_key.as_deref() != Some(""), "admin_key is empty");
        ensure!(
            has_keys != api_keys.is_empty() && !api_keys.contains(&String::new()),
            "api_keys is empty, or one of them is: leave it out to let anyone ask"
        );
        let proxies =
            OneOrMore::values(file.trusted_proxies.take()).into_iter().map(|it| it.0).collect();

        let mut per_minute = TIERS.map(|(_, limit)| limit);
        for (limit, (tier, _)) in per_minute.iter_mut().zip(TIERS) {
            *limit = variable(&format!("RATE_LIMIT_COST_{tier}"))?.unwrap_or(*limit);
        }
        let is_off = variable::<String>("ENABLE_RATE_LIMIT")?.is_some_and(|text| text == "false");
        let is_limited = flag(file.rate_limit.take()).unwrap_or(!is_off);
        let life = |name: &str, default: u32| {
            anyhow::Ok(Duration::from_secs(variable(name)?.map_or(default, NonZeroU32::get).into()))
        };
        Ok(Self {
            access: Access { admin_key, api_keys, proxies },
            limits: Limits {
                per_minute: is_limited.then_some(per_minute),
                exports_per_hour: variable("RATE_LIMIT_EXPORT")?.unwrap_or(5),
                complexity: positive("GRAPHQL_MAX_COMPLEXITY", 1000.0)?,
                depth: positive("GRAPHQL_MAX_DEPTH", 5.0)? as usize,
                memory: (positive("MAX_HEAP_MB", 8192.0)? * f64::from(1 << 20)) as u64,
                memory_percent: positive("MEMORY_REJECT_THRESHOLD_PERCENT", 80.0)?,
            },
            cache: CacheSettings {
                is_on: flag(file.cache.take()).unwrap_or(true),
                recent: life("CACHE_RECENT_DATA_TTL", 300)?,
                historical: life("CACHE_HISTORICAL_DATA_TTL", 86_400)?,
            },
            redis: redis(value(file.redis.take()))?,
        })
    }
}

fn redis(mut url: Option<String>) -> anyhow::Result<Option<Address>> {
    if url.is_none()
        && let Some(host) = variable::<String>("REDIS_HOST")?
    {
        let password = std::env::var("REDIS_PASSWORD").unwrap_or_default();
        let (password, port) =
            (utf8_percent_encode(&password, NON_ALPHANUMERIC), variable("REDIS_PORT")?);
        url = Some(format!("redis://:{password}@{host}:{}", port.unwrap_or(6379u16)));
    }
    // The URL may have a password, so the message leaves it out.
    let parse = |url: String| {
        Address::parse(&url).context("redis: expected a URL such as redis://host:6379")
    };
    url.map(parse).transpose()
}
