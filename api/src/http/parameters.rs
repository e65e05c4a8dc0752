//! A query string, read a part at a time into the types that also describe it in OpenAPI.

use serde::de::DeserializeOwned;
use utoipa::IntoParams;

/// Those that have not been read yet.
#[derive(Debug)]
pub(crate) struct Parameters(pub(crate) Vec<(String, String)>);

impl Parameters {
    /// One without a value is as if it were not there.
    pub(crate) fn new(mut pairs: Vec<(String, String)>) -> Self {
        pairs.retain(|(_, value)| !value.is_empty());
        Self(pairs)
    }

    /// Takes those that a type describes.
    pub(crate) fn take<T: DeserializeOwned + IntoParams>(
        &mut self,
    ) -> Result<T, serde_path_to_error::Error<serde_urlencoded::de::Error>> {
        let names: Vec<_> = T::into_params(|| None).into_iter().map(|it| it.name).collect();
        let own: Vec<_> = self.0.extract_if(.., |(name, _)| names.contains(name)).collect();
        let text = serde_urlencoded::to_string(own).expect("they are text");
        let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(text.as_bytes()));
        serde_path_to_error::deserialize(pairs)
    }
}
