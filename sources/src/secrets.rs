//! Keeps tokens and the keys inside provider URLs out of text. Servers echo them in their errors.

use http::Uri;

/// Shorter parts of a URL are words such as `v1`, not keys.
const SHORTEST_KEY: usize = 6;

#[derive(Debug, Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// The tokens, and each part of the URL's user, path and query values.
    pub(crate) fn new<'a>(url: &'a Uri, tokens: impl Iterator<Item = &'a str>) -> Self {
        let user = url.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
        let user = user.into_iter().flat_map(|(user, _)| user.split(':'));
        let query = url.query().unwrap_or_default().split('&');
        let values = query.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let keys = url
            .path()
            .split('/')
            .chain(values)
            .chain(user)
            .filter(|part| part.len() >= SHORTEST_KEY);
        Self(keys.chain(tokens.filter(|token| !token.is_empty())).map(str::to_owned).collect())
    }

    pub(crate) fn scrub(&self, text: String) -> String {
        self.0.iter().fold(text, |text, secret| text.replace(secret, "[hidden]"))
    }
}
