//! Why a call to the API did not succeed.

use std::fmt;
use std::time::Duration;

use crate::sys::Error;

pub type Reply<T> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The HTTP status, or 0 if no whole answer came.
    pub code: u16,
    pub message: String,
    /// How long the server asked to be left alone.
    pub retry_after: Duration,
}

impl Failure {
    pub const UNAUTHORIZED: u16 = 401;
    pub const FORBIDDEN: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const CONFLICT: u16 = 409;
    pub const GONE: u16 = 410;
    pub const INVALID: u16 = 422;
    pub const TOO_MANY_REQUESTS: u16 = 429;

    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retry_after: Duration::ZERO }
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
