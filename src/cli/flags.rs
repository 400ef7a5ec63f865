//! Reads command-line flags, with errors that name the flag and the command's help.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use crate::sys::{Error, Result};

pub struct Flags {
    parser: lexopt::Parser,
    command: String,
    last: String,
}

impl Flags {
    pub fn from_env() -> Self {
        Self { parser: lexopt::Parser::from_env(), command: String::new(), last: String::new() }
    }

    /// As if they followed `coracle COMMAND`.
    pub fn of(command: &str, arguments: &[String]) -> Self {
        Self { parser: lexopt::Parser::from_args(arguments), command: command.into(), last: String::new() }
    }

    /// The first argument, or an empty string if there is none.
    pub fn command(&mut self) -> Result<String> {
        self.command = self.next()?.map(|arg| arg.text().to_owned()).unwrap_or_default();
        Ok(self.command.clone())
    }

    /// The next argument, which errors then count as part of the command.
    pub fn subcommand(&mut self) -> Result<String> {
        let word = self.next()?.map(|arg| arg.text().to_owned()).unwrap_or_default();
        self.command = format!("{} {word}", self.command);
        Ok(word)
    }

    pub fn next(&mut self) -> Result<Option<Arg>> {
        let arg = match self.parser.next() {
            Ok(None) => return Ok(None),
            Ok(Some(lexopt::Arg::Short(letter))) => Arg::Flag(format!("-{letter}")),
            Ok(Some(lexopt::Arg::Long(name))) => Arg::Flag(format!("--{name}")),
            Ok(Some(lexopt::Arg::Value(word))) => Arg::Word(word),
            Err(error) => return Err(self.misuse(error)),
        };
        arg.text().clone_into(&mut self.last);
        Ok(Some(arg))
    }

    /// The value of the flag just read, as a path.
    pub fn path(&mut self) -> Result<PathBuf> {
        self.parser.value().map(PathBuf::from).map_err(|error| self.misuse(error))
    }

    /// The value of the flag just read, as text.
    pub fn text(&mut self) -> Result<String> {
        let value = self.path()?.into_os_string();
        value.into_string().map_err(|value| self.misuse(format!("{}: {value:?} is not UTF-8", self.last)))
    }

    /// The value of the flag just read, parsed.
    pub fn parse<T: FromStr<Err: Display>>(&mut self) -> Result<T> {
        let text = self.text()?;
        text.parse().map_err(|error| self.misuse(format!("{} {text:?}: {error}", self.last)))
    }

    /// A switch: true when bare, and also written `--flag=true` or `--flag=false`.
    pub fn switch(&mut self) -> Result<bool> {
        let value = if self.last.starts_with("--") { self.parser.optional_value() } else { None };
        match value.as_ref().map(|value| value.to_str()) {
            None | Some(Some("true")) => Ok(true),
            Some(Some("false")) => Ok(false),
            Some(_) => Err(self.misuse(format!("{} takes true or false", self.last))),
        }
    }

    /// Every remaining argument, untouched.
    pub fn rest(&mut self) -> Result<Vec<OsString>> {
        match self.parser.raw_args() {
            Ok(rest) => Ok(rest.collect()),
            Err(error) => Err(self.misuse(error)),
        }
    }

    /// The error for the argument just read, when the command has no use for it.
    pub fn unexpected(&self) -> Error {
        self.misuse(format!("unexpected argument {:?}", self.last))
    }

    pub fn misuse(&self, cause: impl Display) -> Error {
        Error::new(cause.to_string()).remedy(format!("See `coracle {} --help`.", self.command))
    }
}

pub enum Arg {
    /// With its dashes: `-f`, `--follow`.
    Flag(String),
    Word(OsString),
}

impl Arg {
    /// The flag with its dashes, or an empty string for a word, for matching.
    pub fn flag(&self) -> &str {
        match self {
            Self::Flag(name) => name,
            Self::Word(_) => "",
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Flag(name) => name,
            Self::Word(word) => word.to_str().unwrap_or("\u{fffd}"),
        }
    }

    pub fn into_path(self) -> PathBuf {
        match self {
            Self::Flag(name) => name.into(),
            Self::Word(word) => word.into(),
        }
    }
}
