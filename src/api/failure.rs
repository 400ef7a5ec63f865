//! Why a call to the API did not succeed.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::sys::Error;

pub type Reply<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The HTTP status, or 0 if no whole answer came.
    pub code: u16,
    /// As in a v1 `Status`, such as `AlreadyExists`. Empty if the code has no usual reason and none was given.
    pub reason: Cow<'static, str>,
    pub message: String,
    /// A v1 `StatusDetails`.
    pub details: Option<Box<Value>>,
    /// How long the server asked to be left alone.
    pub retry_after: Duration,
}

impl Failure {
    pub const BAD_REQUEST: u16 = 400;
    pub const UNAUTHORIZED: u16 = 401;
    pub const FORBIDDEN: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const CONFLICT: u16 = 409;
    pub const GONE: u16 = 410;
    pub const INVALID: u16 = 422;
    pub const TOO_MANY_REQUESTS: u16 = 429;

    /// With the reason that usually goes with the code.
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self::usual(code, message.into())
    }

    fn usual(code: u16, message: String) -> Self {
        let reason = match code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            409 => "Conflict",
            410 => "Expired",
            413 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            500 => "InternalError",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "",
        };
        Self { code, reason: reason.into(), message, details: None, retry_after: Duration::ZERO }
    }

    /// A v1 `Status`. A failure with no code is the server's own fault.
    pub fn to_status(&self) -> Value {
        let mut status = Map::new();
        let mut set = |field: &str, value: Value| status.insert(field.into(), value);
        set("apiVersion", "v1".into());
        set("kind", "Status".into());
        set("metadata", Map::new().into());
        set("status", "Failure".into());
        set("message", self.message.as_str().into());
        set("code", if self.code == 0 { 500 } else { self.code }.into());
        if self.code == 0 || !self.reason.is_empty() {
            set("reason", if self.code == 0 { "InternalError" } else { &self.reason }.into());
        }
        if let Some(details) = &self.details {
            set("details", Value::clone(details));
        }
        status.into()
    }

    /// For a call whose purpose is met if the object has gone.
    pub fn unless_missing(self) -> Reply<()> {
        if self.code == Self::NOT_FOUND { Ok(()) } else { Err(self) }
    }

    /// The server understood the request and will not grant it, so the same again is of no use for now.
    pub fn is_refusal(&self) -> bool {
        (400..500).contains(&self.code) && !matches!(self.code, Self::UNAUTHORIZED | 408 | Self::TOO_MANY_REQUESTS)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(0, error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.message)
    }
}
