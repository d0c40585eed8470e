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
mod subject;
mod tables;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::{
    harness::Harness, progress::Progress, results::Results, scenarios::Scenario, subject::Subject,
};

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
    /// How many times to alternate between the master and its baselines
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroUsize,
    /// The nodemark to measure [default: that of `cargo build --release`]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// A nodemark to compare it with. The targets are set against commit 25f0b12
    #[arg(long, value_name = "FILE")]
    old: Option<PathBuf>,
    /// The benchmark runs itself with this flag, to measure the memory of a history.
    #[arg(long, hide = true)]
    fill_history: Option<usize>,
    /// Cargo passes this flag for `cargo bench`, but not for `cargo test`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(nodes) = options.fill_history {
        return scenarios::print_history_memory(nodes).map(|()| ExitCode::SUCCESS);
    }
    if !options.bench {
        return Ok(ExitCode::SUCCESS);
    }

    // The simulated workers must log in as real ones do. This has no effect once any TLS client exists.
    nodemark::bench::prefer_x25519();
    // Each simulated worker takes a file descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;

    let binary = match options.binary.clone() {
        Some(binary) => binary,
        None => subject::build_release().await?,
    };
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fleet");
    let mut results = Results::open(&home, &binary)?;
    let progress = Progress::new()?;
    let mut failures = Vec::new();
    for (index, nodes) in options.nodes.iter().map(|nodes| nodes.get()).enumerate() {
        let mut fail = |error: anyhow::Error| {
            let line = format!("FAILED at {nodes} nodes: {error:#}");
            progress.log(&line);
            failures.push(line);
        };
        let harness = Harness::new(nodes, &binary, &mut results, &progress).await;
        let mut harness = match harness.context("setting up") {
            Ok(harness) => harness,
            Err(error) => {
                fail(error);
                continue;
            }
        };
        for round in 0..options.rounds.get() {
            let old = options.old.iter().map(|old| (Subject::Old, old));
            for (subject, binary) in
                old.chain([Subject::Current, Subject::Bare].map(|it| (it, &binary)))
            {
                harness.switch_to(subject, binary).await?;
                // The sweep keeps the queue full, so it gives the same result at any size.
                let is_due = |&it: &Scenario| it != Scenario::Sweep || (index, round) == (0, 0);
                for scenario in Scenario::chosen(&options.only, subject).filter(is_due) {
                    scenario.run(&mut harness).await.unwrap_or_else(&mut fail);
                }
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
