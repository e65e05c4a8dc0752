//! A refused or failed request: a status, and `{"error": why}`.

use http::StatusCode;
use slotflow_query::QueryError;
use warp::Reply;
use warp::reply::Response;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    pub(crate) why: String,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, why: why.into() }
    }

    pub(crate) fn bad_request(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, why)
    }

    pub(crate) fn no_store() -> Self {
        let why = "this server has `store: none`, so it builds no tables or views";
        Self::new(StatusCode::NOT_FOUND, why)
    }
}

impl From<QueryError> for Failure {
    fn from(error: QueryError) -> Self {
        let status = match error {
            QueryError::Invalid(_) | QueryError::Overflow => StatusCode::BAD_REQUEST,
            QueryError::NoSuchView(_) | QueryError::NoTrades => StatusCode::NOT_FOUND,
            QueryError::ViewFailed(_)
            | QueryError::TooLarge
            | QueryError::TooManyGroups
            | QueryError::OutOfMemory
            | QueryError::TimedOut => StatusCode::UNPROCESSABLE_ENTITY,
            QueryError::Moved => StatusCode::CONFLICT,
            QueryError::Filling | QueryError::Behind(_) | QueryError::Store(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            QueryError::Crashed | QueryError::Damaged(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        // The cause names files and hosts, which is for the operator and not for the client.
        if let QueryError::Store(_) = error {
            tracing::warn!("{}", slotflow_chain::describe(&error));
        }
        Self::new(status, error.to_string())
    }
}

impl Reply for Failure {
    fn into_response(self) -> Response {
        warp::reply::with_status(
            warp::reply::json(&serde_json::json!({"error": self.why})),
            self.status,
        )
        .into_response()
    }
}
