//! The parameters of the routes under `/api/v1`, and what is said when one is wrong.

use std::sync::Arc;

use http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use slotflow_chain::Commitment;
use slotflow_query::analytics::Filters;
use utoipa::{IntoParams, ToSchema};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use crate::analytics::parse_day;
use crate::analytics::session::{Asker, Refusal, Session, protocols};
use crate::http::Parameters;

/// The days that a range with one end has at the other.
const ALL_DAYS: (i32, i32) = (0, 200_000);

/// A request, with the parameters that have not been read yet.
pub(super) struct Call {
    pub(super) session: Arc<Session>,
    parameters: Parameters,
}

/// Why a route has no answer.
pub(super) enum Problem {
    /// A code, the name of a parameter, and what is wrong with it.
    Invalid(&'static str, String, String),
    Refused(Refusal),
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Level {
    /// `processed`, `confirmed` (the default) or `finalized`
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub(super) commitment: Commitment,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Narrowing {
    pub(super) protocol_name: Option<String>,
    /// YYYY-MM-DD, in UTC
    pub(super) date_from: Option<String>,
    /// The whole of this day counts
    pub(super) date_to: Option<String>,
    pub(super) success: Option<bool>,
    /// Leaves out inner instructions
    pub(super) top_level_only: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    pub(super) program_id: Option<String>,
    pub(super) signature: Option<String>,
    /// From 1 to 1,000, and by default 100
    pub(super) limit: Option<usize>,
    /// At most 99,000
    pub(super) offset: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Buckets {
    #[param(inline)]
    pub(super) granularity: Option<Granularity>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Granularity {
    Hour,
    Day,
}

pub(super) fn calls(session: BoxedFilter<(Arc<Session>,)>) -> BoxedFilter<(Call,)> {
    let call = |session: Arc<Session>, parameters: Vec<(String, String)>| {
        session.meter.describe(&format!("{parameters:?}"));
        Call { session, parameters: Parameters::new(parameters) }
    };
    session.and(warp::query()).map(call).boxed()
}

impl Call {
    /// Takes the parameters that a type describes.
    pub(super) fn take<T: DeserializeOwned + IntoParams>(&mut self) -> Result<T, Problem> {
        Ok(self.parameters.take()?)
    }

    /// Takes the commitment, which must be all that is left.
    pub(super) fn asker(&mut self) -> Result<Asker<'_>, Problem> {
        let Level { commitment } = self.take()?;
        match self.parameters.0.pop() {
            Some((name, _)) => {
                Err(Problem::Invalid("unrecognized_keys", name, "Unknown parameter".into()))
            }
            None => Ok(Asker { session: &self.session, commitment, name: "" }),
        }
    }
}

impl Narrowing {
    pub(super) fn filters(&self) -> Result<Filters, Problem> {
        let day = |name: &str, text: &Option<String>| {
            let day = text.as_deref().map(parse_day).transpose();
            day.map_err(|why| Problem::Invalid("invalid_format", name.into(), why))
        };
        let (first, last) = (day("date_from", &self.date_from)?, day("date_to", &self.date_to)?);
        if last.is_some() && last < first {
            return Err(Problem::Invalid(
                "too_small",
                "date_to".into(),
                "It is before date_from".into(),
            ));
        }
        Ok(Filters {
            protocols: protocols(self.protocol_name.clone()),
            days: first.or(last).map(|_| (first.unwrap_or(ALL_DAYS.0), last.unwrap_or(ALL_DAYS.1))),
            success: self.success,
            top_level_only: self.top_level_only.unwrap_or(false),
            ..Filters::default()
        })
    }
}

pub(super) fn required<'v>(name: &str, value: &'v Option<String>) -> Result<&'v String, Problem> {
    value.as_ref().ok_or_else(|| Problem::Invalid("invalid_type", name.into(), "Required".into()))
}

pub(super) fn within(
    name: &str,
    value: usize,
    least: usize,
    most: usize,
) -> Result<usize, Problem> {
    let (code, why) = (
        if value < least { "too_small" } else { "too_big" },
        format!("It must be from {least} to {most}"),
    );
    Some(value).filter(|it| (least..=most).contains(it)).ok_or(Problem::Invalid(
        code,
        name.into(),
        why,
    ))
}

pub(super) fn with_status(status: StatusCode, body: serde_json::Value) -> Response {
    warp::reply::with_status(warp::reply::json(&body), status).into_response()
}

impl<E: std::error::Error> From<serde_path_to_error::Error<E>> for Problem {
    fn from(error: serde_path_to_error::Error<E>) -> Self {
        Self::Invalid("invalid_type", error.path().to_string(), error.inner().to_string())
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Reply for Problem {
    fn into_response(self) -> Response {
        match self {
            Self::Invalid(code, name, why) => {
                let details = json!([{"code": code, "path": [name], "message": why}]);
                with_status(
                    StatusCode::BAD_REQUEST,
                    json!({"error": "Validation error", "details": details}),
                )
            }
            Self::Refused(Refusal::Input(name, why)) => {
                Self::Invalid("custom", name.into(), why).into_response()
            }
            Self::Refused(Refusal::Limit(code, why, mut more)) => {
                more["code"] = code.into();
                let body = json!({"error": "Query refused", "message": why, "extensions": more});
                with_status(StatusCode::UNPROCESSABLE_ENTITY, body)
            }
            Self::Refused(Refusal::Failed(failure)) if failure.status.is_server_error() => {
                let body = json!({"error": "Internal server error", "message": failure.why});
                with_status(StatusCode::INTERNAL_SERVER_ERROR, body)
            }
            Self::Refused(Refusal::Failed(failure)) => failure.into_response(),
        }
    }
}
