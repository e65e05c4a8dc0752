//! What replicas share. Nothing depends on it: while it is down, each call says so at once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue};
pub use redis::{RedisError, cmd};

const PATIENCE: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Where a Redis is, and how to log in.
#[derive(Clone)]
pub struct Address(Client);

/// A connection that is made again whenever it fails.
pub struct Redis(Mutex<Option<MultiplexedConnection>>);

impl Address {
    /// From a `redis://` or `rediss://` URL.
    pub fn parse(url: &str) -> Result<Self, RedisError> {
        Client::open(url).map(Self)
    }

    /// Tries it once.
    pub async fn check(&self) -> Result<(), RedisError> {
        self.connect().await.map(drop)
    }

    async fn connect(&self) -> Result<MultiplexedConnection, RedisError> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let mut connection = self.0.get_multiplexed_async_connection_with_config(&config).await?;
        probe().exec_async(&mut connection).await?;
        Ok(connection)
    }
}

/// One that is full, is read-only or allows no scripts answers a `PING`, and is of no use.
fn probe() -> Cmd {
    cmd("EVAL")
        .arg("return redis.call('SETEX', KEYS[1], 1, 1)")
        .arg(1)
        .arg("slotflow:probe")
        .clone()
}

impl Redis {
    /// Returns after one attempt to connect.
    pub async fn start(address: Address) -> Arc<Self> {
        let warn = |error: &RedisError| tracing::warn!("cannot use Redis yet: {error}");
        let redis = Arc::new(Self(address.connect().await.inspect_err(warn).ok().into()));
        tokio::spawn(Self::watch(Arc::downgrade(&redis), address));
        redis
    }

    async fn watch(redis: Weak<Self>, address: Address) {
        while let Some(redis) = redis.upgrade() {
            if redis.run::<()>("probe", &probe()).await.is_none()
                && let Ok(connection) = address.connect().await
            {
                tracing::info!("Redis is up");
                *redis.0.lock() = Some(connection);
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    /// Whether it answered last time.
    pub fn is_up(&self) -> bool {
        self.0.lock().is_some()
    }

    /// The reply to a command, unless it is down. `operation` is for the metrics.
    pub async fn run<T: FromRedisValue>(
        &self,
        operation: &'static str,
        command: &Cmd,
    ) -> Option<T> {
        let mut connection = self.0.lock().clone()?;
        metrics::counter!("redis_operations_total", "operation" => operation).increment(1);
        let reply = command.query_async(&mut connection).await;
        if let Err(error) = &reply
            && self.0.lock().take().is_some()
        {
            tracing::warn!("Redis is down, so the cache and the rate limits are local: {error}");
        }
        reply.ok()
    }
}
