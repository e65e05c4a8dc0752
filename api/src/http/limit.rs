//! Keeps one client from taking the whole query engine.

use std::collections::HashMap;
use std::net::IpAddr;

use http::StatusCode;
use parking_lot::Mutex;

use super::Failure;

const MOST_AT_ONCE: usize = 64;

/// How many queries each address has running.
#[derive(Default)]
pub(super) struct Running(Mutex<HashMap<IpAddr, usize>>);

/// One running query.
pub(super) struct Turn<'a>(&'a Running, IpAddr);

impl Running {
    pub(super) fn admit(&self, client: IpAddr) -> Result<Turn<'_>, Failure> {
        let mut running = self.0.lock();
        let count = running.entry(client).or_default();
        if *count == MOST_AT_ONCE {
            let why = format!("this address already has {MOST_AT_ONCE} queries running");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, why));
        }
        *count += 1;
        Ok(Turn(self, client))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut running = self.0.0.lock();
        if let Some(count @ 2..) = running.remove(&self.1) {
            running.insert(self.1, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_is_limited_and_others_are_not() {
        let (running, busy) = (Running::default(), IpAddr::from([127, 0, 0, 1]));
        let mut turns: Vec<_> = (0..MOST_AT_ONCE).map(|_| running.admit(busy).unwrap()).collect();
        assert!(running.admit(busy).is_err());
        assert!(running.admit(IpAddr::from([127, 0, 0, 2])).is_ok());
        turns.pop();
        assert!(running.admit(busy).is_ok());
        drop(turns);
        assert!(running.0.lock().is_empty());
    }
}
