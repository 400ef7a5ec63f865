//! The one error type: the steps that were under way, the cause, and what to do about it.

use std::fmt;

use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Boxed, so that a `Result` is small and `?` compiles to little.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Parts {
    /// Innermost first.
    steps: Vec<String>,
    cause: String,
    errno: Option<Errno>,
    remedy: String,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self::with_errno(cause.into(), None)
    }

    /// For a cause in other words than the kernel's.
    #[cold]
    pub fn with_errno(cause: String, errno: Option<Errno>) -> Self {
        Self(Box::new(Parts { steps: Vec::new(), cause, errno, remedy: String::new() }))
    }

    /// Names the object or the step, such as `cannot read /etc/hosts`.
    pub fn during(mut self, step: impl Into<String>) -> Self {
        self.0.steps.push(step.into());
        self
    }

    /// Adds a whole sentence that says how to mend the fault.
    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.0.remedy = remedy.into();
        self
    }

    pub fn errno(&self) -> Option<Errno> {
        self.0.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for step in self.0.steps.iter().rev() {
            write!(out, "{step}: ")?;
        }
        if self.0.remedy.is_empty() {
            out.write_str(&self.0.cause)
        } else {
            write!(out, "{}. {}", self.0.cause.trim_end_matches('.'), self.0.remedy)
        }
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::with_errno(error.to_string(), Errno::from_io_error(&error))
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        std::io::Error::from(errno).into()
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Adds the step under way to a failed result.
pub trait Context<T>: Sized {
    fn context<S: Into<String>>(self, step: impl FnOnce() -> S) -> Result<T>;

    /// Shorthand for the step `cannot VERB PATH`. A full or read-only disk gets its remedy here.
    fn cannot(self, verb: &str, path: &std::path::Path) -> Result<T>;
}

#[cold]
fn cannot(mut error: Error, verb: &str, path: &std::path::Path) -> Error {
    if error.0.remedy.is_empty() {
        error.0.remedy = super::room::remedy(&error, path).unwrap_or_default();
    }
    error.during(format!("cannot {verb} {}", path.display()))
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<S: Into<String>>(self, step: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| error.into().during(step()))
    }

    fn cannot(self, verb: &str, path: &std::path::Path) -> Result<T> {
        self.map_err(|error| cannot(error.into(), verb, path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_from_object_to_remedy_and_keeps_the_errno() {
        let failed: Result<()> = Err(Errno::NOENT).cannot("open", "/x".as_ref());
        let error = failed.unwrap_err().during("pod default/web").remedy("Create it.");
        assert_eq!(
            error.to_string(),
            "pod default/web: cannot open /x: No such file or directory (os error 2). Create it."
        );
        assert_eq!(error.errno(), Some(Errno::NOENT));
    }
}
