//! Keeps tokens and the keys inside provider URLs out of text. Servers echo them in their errors.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use percent_encoding::percent_decode_str;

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
        let decoded =
            keys.clone().map(|key| percent_decode_str(key).decode_utf8_lossy().into_owned());
        let literal = keys.chain(tokens.filter(|token| !token.is_empty())).map(str::to_owned);
        Self(basic_credentials(url).into_iter().chain(literal).chain(decoded).collect())
    }

    pub(crate) fn scrub(&self, text: String) -> String {
        self.0.iter().fold(text, |text, secret| text.replace(secret, "[hidden]"))
    }
}

/// The URL's user and password, as the `Authorization` header carries them.
pub(crate) fn basic_credentials(url: &Uri) -> Option<String> {
    let (user, _) = url.authority()?.as_str().rsplit_once('@')?;
    Some(BASE64_STANDARD.encode(percent_decode_str(user).collect::<Vec<u8>>()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_key_is_hidden() {
        let url = "https://me:pass%2Fword@host/v2/path-key?api-key=query%2Bkey".parse().unwrap();
        let echo = "v2 path-key query%2Bkey query+key pass/word bWU6cGFzcy93b3Jk tok";
        let scrubbed = Secrets::new(&url, ["tok"].into_iter()).scrub(echo.into());
        assert_eq!(scrubbed, format!("v2{}", " [hidden]".repeat(6)));
    }
}
