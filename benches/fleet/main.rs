//! Measures the master with a simulated fleet, against a real etcd and kube-apiserver.
//! `docs/performance.md` has the method.
#![allow(clippy::cast_precision_loss, reason = "counts here are far below 2^52")]

mod audit;
mod bare;
mod cluster;
mod figures;
mod fleet;
mod harness;
mod machines;
mod master;
mod plot;
mod probes;
mod process;
mod progress;
mod relay;
mod results;
mod scenarios;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{harness::Harness, progress::Progress, results::Results, scenarios::Scenario};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// Sizes of cluster
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "500,5000"
    )]
    nodes: Vec<NonZeroUsize>,
    /// What to measure [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How many times to alternate between the master and the bare client
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroUsize,
    /// The nodemark to measure
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_nodemark"))]
    binary: PathBuf,
    /// Cargo passes this flag for `cargo bench`, but not for `cargo test`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if !options.bench {
        return Ok(ExitCode::SUCCESS);
    }

    // Each simulated worker takes a file descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;

    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fleet");
    let mut results = Results::open(&home, &options.binary)?;
    let progress = Progress::new()?;
    let mut failures = Vec::new();
    for (index, nodes) in options.nodes.iter().map(|nodes| nodes.get()).enumerate() {
        let mut fail = |error: anyhow::Error| {
            let line = format!("FAILED at {nodes} nodes: {error:#}");
            progress.log(&line);
            failures.push(line);
        };
        let harness = Harness::new(nodes, &options.binary, &mut results, &progress).await;
        let mut harness = match harness.context("setting up") {
            Ok(harness) => harness,
            Err(error) => {
                fail(error);
                continue;
            }
        };
        // The sweep keeps the queue full, so it gives the same result at any size and runs only at
        // the first.
        let scenarios = Scenario::chosen(&options.only);
        for scenario in scenarios.filter(|&it| it != Scenario::Sweep || index == 0) {
            if let Err(error) = scenario.run(&mut harness, options.rounds.get()).await {
                fail(error);
            }
        }
        harness.close().await;
    }
    progress.finish();

    println!("\n{}", results.tables());
    let folder = results.folder().display();
    println!("The tables, the plot and the logs are in {folder}");
    for line in &failures {
        eprintln!("{line}");
    }
    Ok(ExitCode::from(u8::from(!failures.is_empty())))
}
