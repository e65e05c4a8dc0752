//! What each client has spent in the last minute or hour, here and, through Redis, on all replicas.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use slotflow_sinks::redis::{Redis, cmd};

use super::Client;

/// A window's budget.
pub(super) const WHOLE: u64 = 1_000_000_000_000;
const MOST_CLIENTS: usize = 100_000;

/// Does to a hash what [`Account::spend`] does to `spent`, by Redis's own clock.
const SPEND: &str = "
local now, amount, room = tonumber(redis.call('TIME')[1]), tonumber(ARGV[1]), tonumber(ARGV[2])
local spent = redis.call('HGETALL', KEYS[1])
for at = 1, #spent, 2 do
  if spent[at] + ARGV[3] <= now then redis.call('HDEL', KEYS[1], spent[at]) else room = room - spent[at + 1] end
end
if amount <= room then
  redis.call('HINCRBY', KEYS[1], now, ARGV[1])
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
return {amount <= room and 1 or 0, now, redis.call('HGETALL', KEYS[1])}";

pub(super) struct Budgets {
    /// In seconds.
    window: u64,
    accounts: Cache<Client, Arc<Account>>,
    redis: Option<Arc<Redis>>,
}

/// One client's, in this process. Each of its running requests holds it.
#[derive(Default)]
pub(super) struct Account {
    spent: Mutex<BTreeMap<u64, u64>>,
}

/// A budget after an attempt to spend from it.
#[derive(Debug, Default)]
pub(super) struct Balance {
    pub(super) is_granted: bool,
    /// In Unix seconds.
    pub(super) now: u64,
    window: u64,
    /// By the second.
    spent: BTreeMap<u64, u64>,
}

impl Budgets {
    pub(super) fn new(window: u64, redis: Option<Arc<Redis>>) -> Self {
        Self { window, accounts: Cache::new(MOST_CLIENTS), redis }
    }

    pub(super) fn account(&self, client: Client) -> Arc<Account> {
        let found = self.accounts.get_or_insert_with(&client, || Ok::<_, ()>(Arc::default()));
        found.unwrap_or_default()
    }

    /// A debt is for work that has been done, and so is always granted.
    pub(super) async fn spend(&self, client: Client, amount: u64, is_debt: bool) -> Balance {
        let (account, room) = (self.account(client), if is_debt { u64::MAX } else { WHOLE });
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (window, key) = (self.window, client.key.map_or(0, |at| at + 1));
        if let Some(redis) = &self.redis {
            let key = format!("slotflow:spent:{window}:{key}:{}", client.address);
            let mut command = cmd("EVAL");
            command.arg(SPEND).arg(1).arg(key).arg(amount).arg(room).arg(window);
            if let Some((is_granted, shared_now, spent)) = redis.run("spend", &command).await {
                // So that an outage does not wipe the slate.
                account.spend((now, window), amount, if is_granted { u64::MAX } else { 0 });
                return Balance { is_granted, now: shared_now, window, spent };
            }
        }
        account.spend((now, window), amount, room)
    }
}

impl Account {
    fn spend(&self, (now, window): (u64, u64), amount: u64, room: u64) -> Balance {
        let mut spent = self.spent.lock();
        spent.retain(|second, _| second + window > now);
        let is_granted = spent.values().sum::<u64>() + amount <= room;
        if is_granted {
            *spent.entry(now).or_default() += amount;
        }
        Balance { is_granted, now, window, spent: spent.clone() }
    }
}

impl Balance {
    pub(super) fn used(&self) -> u64 {
        self.spent.values().sum()
    }

    /// The Unix second at which there is more room than now, and enough for `amount`.
    pub(super) fn room_at(&self, amount: u64) -> u64 {
        let mut used = self.used();
        let frees_enough = |(second, spent): (&u64, &u64)| {
            used -= spent;
            (used + amount <= WHOLE).then_some(*second)
        };
        self.spent.iter().find_map(frees_enough).unwrap_or(self.now) + self.window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides() {
        let (account, third) = (Account::default(), WHOLE / 3);
        let granted =
            [100, 110, 120, 159, 160, 161, 170].map(|now| account.spend((now, 60), third, WHOLE));
        assert_eq!(
            granted.each_ref().map(|it| it.is_granted),
            [true, true, true, false, true, false, true]
        );
        assert_eq!([granted[3].room_at(third), granted[3].room_at(2 * third)], [160, 170]);
    }
}
