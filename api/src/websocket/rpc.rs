//! The JSON-RPC methods of one connection, with spray's codes and messages.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use slotflow_dataflow::live::{Change, Subscription};
use slotflow_operators::live::{Feed, Query, QueryError, WatchlistError};

use super::options::StreamOptions;
use super::replays::Request;
use super::views;
use crate::Services;

/// A notification up to its subscription's id.
pub(super) fn notification_head(feed: Feed) -> &'static str {
    match feed {
        Feed::Spray => r#"{"jsonrpc":"2.0","method":"sprayNotification","params":{"subscription":"#,
        Feed::Stream(_) => {
            r#"{"jsonrpc":"2.0","method":"streamNotification","params":{"subscription":"#
        }
    }
}

pub(super) const NOTIFICATION_RESULT: &str = r#","result":"#;
pub(super) const NOTIFICATION_TAIL: &str = "}}";

pub(crate) const LARGEST_REQUEST: usize = 257 << 10;
const MOST_SUBSCRIPTIONS: usize = 10_000;

#[derive(Deserialize)]
struct Call<'a> {
    jsonrpc: String,
    /// Absent in a notification, which gets no reply. It may be present and null.
    #[serde(default, deserialize_with = "present")]
    id: Option<Value>,
    method: String,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// What a request changes.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) changes: Vec<Change>,
    pub(super) replays: Vec<Request>,
    pub(super) views: Vec<(u64, views::Request)>,
    ended_views: Vec<u64>,
}

impl Effects {
    /// The subscriptions that it ends.
    pub(super) fn ended(&self) -> Vec<u64> {
        let id = |change: &Change| {
            if let Change::Unsubscribe(ended) = change { Some(ended.id) } else { None }
        };
        self.changes.iter().filter_map(id).chain(self.ended_views.iter().copied()).collect()
    }
}

struct Refusal {
    code: i32,
    message: String,
    data: Option<String>,
}

impl Refusal {
    fn new(code: i32, message: &str) -> Self {
        Self { code, message: message.into(), data: None }
    }

    fn invalid_params(why: impl ToString) -> Self {
        Self { data: Some(why.to_string()), ..Self::new(-32602, "Invalid params") }
    }

    fn over_limit(code: i32, message: &str, limit: usize) -> Self {
        Self { data: Some(format!("Exceeded max limit of {limit}")), ..Self::new(code, message) }
    }

    fn invalid_request(id: &Value) -> Value {
        Self::new(-32600, "Invalid request").reply(id)
    }

    fn reply(self, id: &Value) -> Value {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(data) = self.data {
            error["data"] = data.into();
        }
        json!({"jsonrpc": "2.0", "id": id, "error": error})
    }
}

/// A connection's subscriptions.
#[derive(Default)]
pub(crate) struct Session {
    /// That of a view has no feed.
    subscriptions: HashMap<u64, Option<Feed>>,
    /// Plain HTTP has none, since it has nowhere to send notifications.
    services: Option<Arc<Services>>,
}

impl Session {
    pub(super) fn new(services: Arc<Services>) -> Self {
        Self { services: Some(services), ..Self::default() }
    }

    /// The reply to a request that came by plain HTTP.
    pub(crate) fn reply_over_http(request: &[u8]) -> Option<String> {
        Self::default().handle(request).1
    }

    /// What a request or a batch of them changes, and the reply to it.
    pub(super) fn handle(&mut self, request: &[u8]) -> (Effects, Option<String>) {
        let mut effects = Effects::default();
        let reply = if request.len() > LARGEST_REQUEST {
            Some(
                Refusal::over_limit(-32007, "Request is too big", LARGEST_REQUEST)
                    .reply(&Value::Null),
            )
        } else if let Ok(batch) = serde_json::from_slice::<Vec<&RawValue>>(request) {
            let replies: Vec<_> =
                batch.iter().filter_map(|call| self.call(call, &mut effects)).collect();
            let empty = batch.is_empty().then(|| Refusal::invalid_request(&Value::Null));
            empty.or((!replies.is_empty()).then_some(replies.into()))
        } else if let Ok(call) = serde_json::from_slice(request) {
            self.call(call, &mut effects)
        } else {
            Some(Refusal::new(-32700, "Parse error").reply(&Value::Null))
        };
        (effects, reply.map(|reply| reply.to_string()))
    }

    /// A last notification for each subscription: an error, or for spray the null that ends a feed.
    pub(super) fn last_words(&self, is_error: bool, reason: &str) -> Vec<String> {
        let words = |(&id, &feed): (&u64, &Option<Feed>)| {
            last_notification(id, feed, (is_error || feed != Some(Feed::Spray)).then_some(reason))
        };
        self.subscriptions.iter().map(words).collect()
    }

    /// Forgets a subscription that has ended by itself. If it failed, returns what to tell the client.
    pub(super) fn end(&mut self, id: u64, error: Option<String>) -> Option<String> {
        let feed = self.subscriptions.remove(&id)?;
        error.map(|error| last_notification(id, feed, Some(&error)))
    }

    pub(super) fn unsubscribe_all(&mut self) -> Vec<Change> {
        self.subscriptions
            .drain()
            .filter_map(|(id, feed)| Some(Change::Unsubscribe(Subscription { id, feed: feed? })))
            .collect()
    }

    fn call(&mut self, text: &RawValue, effects: &mut Effects) -> Option<Value> {
        let call = serde_json::from_str::<Call<'_>>(text.get()).ok();
        let Some(Call { id, method, params, .. }) = call.filter(|call| call.jsonrpc == "2.0")
        else {
            let request: Value = serde_json::from_str(text.get()).unwrap_or_default();
            return Some(Refusal::invalid_request(&request["id"]));
        };
        let (id, params) = (id?, params.map_or("[]", RawValue::get));
        let result = match method.as_str() {
            "spraySubscribe" | "sprayUnsubscribe" | "streamSubscribe" | "streamUnsubscribe"
            | "viewSubscribe" | "viewUnsubscribe"
                if self.services.is_none() =>
            {
                Err(Refusal::new(-32603, "Internal error"))
            }
            "spraySubscribe" => self.subscribe_spray(params, effects),
            "streamSubscribe" => self.subscribe_stream(params, effects),
            "sprayUnsubscribe" => Ok(self.unsubscribe(params, true, effects).is_some().into()),
            "streamUnsubscribe" => Ok(self.unsubscribe(params, false, effects).is_some().into()),
            "viewSubscribe" => self.subscribe_view(params, effects),
            "viewUnsubscribe" => Ok(self.unsubscribe_view(params, effects).is_some().into()),
            _ => Err(Refusal::new(-32601, "Method not found")),
        };
        Some(match result {
            Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
            Err(refusal) => refusal.reply(&id),
        })
    }

    fn subscribe_spray(&mut self, params: &str, effects: &mut Effects) -> Result<Value, Refusal> {
        let (subscription, query) = self.add(Feed::Spray, spray_params(params)?)?;
        effects.changes.push(Change::Subscribe(subscription, query));
        Ok(subscription.id.into())
    }

    fn subscribe_stream(&mut self, params: &str, effects: &mut Effects) -> Result<Value, Refusal> {
        let (options, query) = stream_params(params)?;
        let span =
            options.span().map_err(|why| Refusal::invalid_params(format!("options: {why}")))?;
        let (commitment, has_start) = (options.commitment, options.has_start());
        let (subscription, query) = self.add(Feed::Stream(commitment), query)?;
        match span {
            None => effects.changes.push(Change::Subscribe(subscription, query)),
            Some(span) => {
                effects.replays.push(Request { subscription, commitment, query, span, has_start })
            }
        }
        Ok(subscription.id.into())
    }

    fn subscribe_view(&mut self, params: &str, effects: &mut Effects) -> Result<Value, Refusal> {
        let why = "this server has `store: none`, so it builds no tables or views";
        let engine = self
            .services
            .as_ref()
            .and_then(|it| it.engine.as_ref())
            .ok_or_else(|| Refusal::invalid_params(why))?;
        let request = views::Request::new(params, engine).map_err(Refusal::invalid_params)?;
        let id = self.new_id()?;
        self.subscriptions.insert(id, None);
        effects.views.push((id, request));
        Ok(id.into())
    }

    fn new_id(&self) -> Result<u64, Refusal> {
        if self.subscriptions.len() >= MOST_SUBSCRIPTIONS {
            return Err(Refusal::over_limit(
                -32006,
                "Too many subscriptions on the connection",
                MOST_SUBSCRIPTIONS,
            ));
        }
        // Below 2^53, so that JavaScript keeps every digit.
        let mut ids = std::iter::repeat_with(|| rand::random::<u64>() >> 11);
        Ok(ids.find(|id| !self.subscriptions.contains_key(id)).expect("the supply is endless"))
    }

    fn add(&mut self, feed: Feed, query: &RawValue) -> Result<(Subscription, Arc<Query>), Refusal> {
        let id = self.new_id()?;
        let query = Query::from_json(query.get()).map_err(|error| match error {
            QueryError::Shape(_) => Refusal::invalid_params(error),
            QueryError::TooManyRequests(_) | QueryError::TooManyConditions => {
                Refusal::new(-32602, &format!("invalid query: {error}"))
            }
        })?;
        let lists = self.services.as_ref().map(|services| services.watchlists.current());
        let is_known = |name: &str| lists.iter().any(|lists| lists.all().contains_key(name));
        if let Some(name) = query.watchlists().find(|name| !is_known(name)) {
            return Err(Refusal::invalid_params(WatchlistError::Unknown(name.into())));
        }
        self.subscriptions.insert(id, Some(feed));
        Ok((Subscription { id, feed }, Arc::new(query)))
    }

    fn unsubscribe(&mut self, params: &str, is_spray: bool, effects: &mut Effects) -> Option<()> {
        let [id]: [u64; 1] = serde_json::from_str(params).ok()?;
        let feed =
            self.subscriptions.get(&id)?.filter(|&feed| (feed == Feed::Spray) == is_spray)?;
        effects.changes.push(Change::Unsubscribe(Subscription { id, feed }));
        self.subscriptions.remove(&id).map(drop)
    }

    fn unsubscribe_view(&mut self, params: &str, effects: &mut Effects) -> Option<()> {
        let [id]: [u64; 1] = serde_json::from_str(params).ok()?;
        self.subscriptions.get(&id).filter(|feed| feed.is_none())?;
        effects.ended_views.push(id);
        self.subscriptions.remove(&id).map(drop)
    }
}

fn last_notification(id: u64, feed: Option<Feed>, error: Option<&str>) -> String {
    let (head, key) = (
        feed.map_or(views::NOTIFICATION_HEAD, notification_head),
        error.map_or("result", |_| "error"),
    );
    format!(r#"{head}{id},"{key}":{}{NOTIFICATION_TAIL}"#, json!(error))
}

fn spray_params(params: &str) -> Result<&RawValue, Refusal> {
    let query = serde_json::from_str(params).map(|[query]: [&RawValue; 1]| query);
    query.map_err(|_| Refusal::invalid_params("params must be an array of exactly one query"))
}

fn stream_params(params: &str) -> Result<(StreamOptions, &RawValue), Refusal> {
    let (query, options) =
        match serde_json::from_str::<Vec<&RawValue>>(params).unwrap_or_default()[..] {
            [query] => (query, "null"),
            [query, options] => (query, options.get()),
            _ => {
                return Err(Refusal::invalid_params(
                    "params must be an array of a query and, optionally, its options",
                ));
            }
        };
    let options: Option<StreamOptions> = serde_json::from_str(options)
        .map_err(|error| Refusal::invalid_params(format!("options: {error}")))?;
    Ok((options.unwrap_or_default(), query))
}
