//! Reading a command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::process;

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, CommandFactory, Parser, ValueEnum, value_parser};

use crate::generate;

/// A hidden flag of every program, for `cargo xtask dist` alone. It is no part of the promise.
const GENERATE: &str = "internal-generate";

/// What `--format` takes.
#[derive(Clone, Copy, Debug, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them, and take a screen more for --help")]
pub enum Format {
    Text,
    Json,
}

/// What `words` say. It exits if they are wrong, or ask only for help or the like.
pub fn parse<A: Parser>(words: impl IntoIterator<Item = OsString>) -> (A, ArgMatches) {
    let flag = Arg::new(GENERATE).long(GENERATE).value_parser(value_parser!(PathBuf));
    let matches = A::command().arg(flag.hide(true).exclusive(true)).get_matches_from(words);
    if let Some(dir) = matches.get_one::<PathBuf>(GENERATE) {
        if let Err(cause) = generate::files::<A>(dir) {
            wrong_usage::<A>(format_args!("cannot write to {dir:?}: {cause}"));
        }
        process::exit(0);
    }
    (A::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), matches)
}

/// Exits with status 2.
pub fn wrong_usage<A: CommandFactory>(message: impl Display) -> ! {
    A::command().error(ErrorKind::ValueValidation, message).exit()
}
