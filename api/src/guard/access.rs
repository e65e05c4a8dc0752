//! Who a request is from.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use http::Request;
use http::header::AUTHORIZATION;
use ipnet::IpNet;

use crate::exports::is_download;

/// Who may ask.
#[derive(Default)]
pub struct Access {
    /// Its bearer is not limited, and may change things.
    pub admin_key: Option<String>,
    /// If there are any, all but `/health` and signed links needs one of them.
    pub api_keys: Vec<String>,
    /// What these say in `X-Forwarded-For` is believed.
    pub proxies: Vec<IpNet>,
}

/// Each has limits of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Client {
    pub(super) address: IpAddr,
    /// The position of its API key.
    pub(super) key: Option<usize>,
    pub(crate) is_admin: bool,
}

impl Access {
    /// `None` if it lacks a key that it needs.
    pub(super) fn identify<B>(&self, request: &Request<B>, peer: IpAddr) -> Option<Client> {
        let header = |name: &str| request.headers().get(name)?.to_str().ok();
        let bearer = header(AUTHORIZATION.as_str()).and_then(|value| {
            let (scheme, key) = value.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
        });
        let is_socket = crate::websocket::is_asked_for(request);
        let route = super::route(request.uri());
        let is_open = (route == "/health" || is_download(route)) && !is_socket;
        // A browser cannot give a WebSocket a header.
        let query = request.uri().query().filter(|_| is_socket);
        let query = query
            .and_then(|query| serde_urlencoded::from_str::<HashMap<String, String>>(query).ok());
        let in_url = query.as_ref().and_then(|query| query.get("api_key")).map(String::as_str);
        // Comparing keyed hashes takes the same time however much of a key is right.
        let hasher = RandomState::new();
        let offered =
            [bearer, header("x-api-key"), in_url].map(|key| key.map(|key| hasher.hash_one(key)));
        let is_offered = |key: &String| offered.contains(&Some(hasher.hash_one(key)));
        let (key, is_admin) =
            (self.api_keys.iter().position(is_offered), self.admin_key.iter().any(is_offered));
        (self.api_keys.is_empty() || key.is_some() || is_admin || is_open).then(|| Client {
            address: self.address(request, peer),
            key,
            is_admin,
        })
    }

    /// Each proxy adds the address that it heard from, so all before the last stranger may be made up.
    fn address<B>(&self, request: &Request<B>, peer: IpAddr) -> IpAddr {
        let lines = request.headers().get_all("x-forwarded-for").iter();
        let mut hops =
            lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(|hop| {
                let hop = str::from_utf8(hop).ok()?.trim();
                hop.parse().ok().or_else(|| hop.parse().ok().as_ref().map(SocketAddr::ip))
            });
        let mut address = peer.to_canonical();
        while self.proxies.iter().any(|proxy| proxy.contains(&address))
            && let Some(Some(before)) = hops.next_back()
        {
            address = IpAddr::to_canonical(&before);
        }
        match address {
            // Anyone who has one has all 64 lower bits to choose.
            IpAddr::V6(long) => Ipv6Addr::from_bits(long.to_bits() >> 64 << 64).into(),
            short => short,
        }
    }
}
