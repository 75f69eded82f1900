//! Headers that can hold a credential. Their errors never quote a value.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::model::failure::Failure;

pub fn header_map(pairs: &[(String, String)]) -> Result<HeaderMap, Failure> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let name: HeaderName = name
            .parse()
            .map_err(|_| Failure::settings(format!("{name:?} is not a header name")))?;
        let value: HeaderValue = sensitive(value, &format!("the value of header {name}"))?;
        headers.try_append(name, value).map_err(Failure::settings)?;
    }
    Ok(headers)
}

pub fn bearer(token: &str) -> Result<HeaderValue, Failure> {
    sensitive(&format!("Bearer {}", token.trim()), "the token")
}

pub fn basic(user: &str, password: &str) -> Result<HeaderValue, Failure> {
    let encoded: String = BASE64_STANDARD.encode(format!("{user}:{password}"));
    sensitive(&format!("Basic {encoded}"), "the password")
}

fn sensitive(text: &str, what: &str) -> Result<HeaderValue, Failure> {
    let mut value = HeaderValue::from_str(text)
        .map_err(|_| Failure::settings(format!("{what} holds a control character")))?;
    value.set_sensitive(true);
    Ok(value)
}
