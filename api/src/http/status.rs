//! `GET /status`.

use std::sync::Arc;

use serde_json::{Value, json};
use slotflow_query::StoreStatus;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use crate::Services;

pub(super) fn route(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    warp::path!("status")
        .and(warp::get())
        .map(move || warp::reply::json(&status(&services)).into_response())
        .boxed()
}

fn status(services: &Services) -> Value {
    let catalog = services.engine.as_ref().map(|engine| engine.catalog());
    let heads =
        catalog.map_or_else(|| services.progress.borrow().heads.clone(), |catalog| catalog.heads());
    let sources: Vec<_> = services.sources.iter().map(|source| source.status()).collect();
    let newest = sources.iter().filter_map(|source| source.slot).max();
    let store = catalog.map(|catalog| {
        let StoreStatus { committed, unstored_blocks, error } = catalog.store_status();
        json!({
            "kind": committed.contents.kind(),
            "committed": committed.covered.last(),
            "commits": committed.commits,
            "blocks_in_journal": unstored_blocks,
            "error": error,
        })
    });
    json!({
        "processed": heads.processed,
        "confirmed": heads.confirmed,
        "finalized": heads.finalized,
        "first": heads.first,
        "gaps": heads.gaps,
        "lag": newest.zip(heads.processed).map(|(newest, processed)| newest.saturating_sub(processed)),
        "sources": sources,
        "store": store,
    })
}
