//! Keeps the commands and config keys in `docs/reference.md` in step with the code.
//! `tests/e2e/reference.rs` does the same for its metrics.

mod chart_schema;
mod commands;
mod config;

use std::{env, fs};

use crate::{devices::nvidia, master::config::MasterConfig, worker::config::WorkerConfig};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");
/// From this heading on, the page is written by `tests/e2e/reference.rs`.
const METRICS: &str = "## Metrics\n";
const INTRODUCTION: &str = "# Reference

Every [command](#commands), [config key](#config-files) and [metric](#metrics). Tests write this page
from the code, and fail when it is out of date: `NODEMARK_REWRITE_DOCS=1 scripts/test reference`.

## Commands

A flag beats its variable, which beats the config file. A command also takes the flags of those above
it. Exit code 0 is success, 1 failure and 2 wrong usage. A DURATION is written as in Go: `90s`, `1h30m`.

Under the name `kubectl-nodemark`, the program is a plugin of kubectl and `admin` may be left out:

```sh
ln -s \"$(command -v nodemark)\" ~/.local/bin/kubectl-nodemark   # any folder on PATH
kubectl nodemark status
```

`nodemark --version` shows the release and the commit: `NODEMARK_COMMIT` if that was set for the
build, else git's, else the one that `cargo package` recorded.
";
const CONFIG_FILES: &str = "
## Config files

Each is read again when it changes. After a bad edit, the last good one stays in force.
";

const TOPOLOGY: &str = "
### `nodemark worker --topology-config`

Its one key is `excludeList`, which [`config/topology.yaml`](../config/topology.yaml) explains.

";

/// A line of a Markdown table.
fn row(cells: &[&str]) -> String {
    let cells = cells.iter().map(|cell| cell.replace('|', "\\|"));
    format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

/// Escapes the characters of plain text that Markdown would take for markup.
fn prose(text: &str) -> String {
    let escape = |part: &str| part.replace('*', "\\*").replace('<', "\\<");
    let parts = text.split('`').enumerate();
    let parts = parts.map(|(index, part)| {
        if index % 2 == 0 {
            escape(part)
        } else {
            part.into()
        }
    });
    parts.collect::<Vec<_>>().join("`").replace('\n', " ")
}

#[test]
fn the_reference_has_every_command_flag_and_config_key() {
    let expected = [
        INTRODUCTION,
        &commands::sections(&super::arguments::command(), "nodemark"),
        CONFIG_FILES,
        &config::section::<MasterConfig>("master", "`nodemark master --config`"),
        &config::section::<WorkerConfig>("worker", "`nodemark worker --config`"),
        &config::section::<nvidia::config::NvidiaConfig>("nvidia", "NVIDIA GPUs"),
        TOPOLOGY,
    ]
    .concat();
    let page = fs::read_to_string(PAGE).unwrap();
    let (found, metrics) = page.split_at(page.find(METRICS).unwrap());
    if env::var_os("NODEMARK_REWRITE_DOCS").is_some() {
        fs::write(PAGE, expected + metrics).unwrap();
    } else {
        let difference = expected.lines().zip(found.lines()).find(|(a, b)| a != b);
        assert!(
            expected == found,
            "run `NODEMARK_REWRITE_DOCS=1 scripts/test reference`: {difference:#?}"
        );
    }
}
