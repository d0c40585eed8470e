//! Writing results to standard output, and warnings to standard error.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::Context;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::text;

/// The value of `--output`: text for people, or JSON for scripts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Prints `text` and a line break. It is no error if the reader has closed the pipe, as `head`
/// does.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}

/// Prints a warning to standard error, with control characters escaped.
pub fn warn(warning: impl Display) {
    let _ = writeln!(
        io::stderr(),
        "warning: {}",
        text::escape(&warning.to_string())
    );
}

/// Aligned columns with no borders, as kubectl prints them. Every cell is escaped.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(
        rows.into_iter()
            .map(|row| row.map(|cell| text::escape(&cell))),
    );
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
