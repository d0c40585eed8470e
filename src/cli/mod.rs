//! Arguments, signals and printing.

mod admin;
mod arguments;
mod check;
mod gpu;
mod logging;
mod objects;
mod offline;
mod output;
mod prune;
#[cfg(test)]
mod reference;

use std::{io::Write, process::ExitCode};

use anyhow::{Context, anyhow};
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use self::arguments::Command;
use crate::{master, text, worker};

/// Runs the command that the process's arguments name. The exit code is 0 for success, 1 for
/// failure and 2 for wrong usage.
#[must_use]
pub fn main() -> ExitCode {
    let arguments = match arguments::parse() {
        Ok(arguments) => arguments,
        Err(code) => return code,
    };
    logging::start(&arguments.logging);
    crate::api::dial::prefer_x25519();
    match run(arguments.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {}", text::causes(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    // Only the master has work for more than one thread.
    let mut builder = match command {
        Command::Master(_) => runtime::Builder::new_multi_thread(),
        _ => runtime::Builder::new_current_thread(),
    };
    let runtime = builder
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let result = runtime.block_on(async {
        match command {
            Command::Master(options) => Ok(Box::pin(master::run(*options, stop_signal()?)).await?),
            Command::Worker(options) => Ok(worker::run(*options, stop_signal()?).await?),
            Command::Admin(options) => admin::run(options).await,
            Command::Features(options) => offline::features(&options).await,
            Command::Labels(options) => offline::labels(options).await,
            Command::Check(options) => check::run(&options),
            Command::Gpu(options) => gpu::run(options).await,
            Command::Provider(command) => (command.run(stop_signal).await).map_err(|e| anyhow!(e)),
            Command::Prune(options) => prune::run(options).await,
            Command::Completions { shell } => output::print(&arguments::completions(shell)),
        }
    });
    // A read of sysfs can hang forever, and must not keep the process from ending.
    runtime.shutdown_background();
    result
}

/// Returns a token that the first SIGTERM or SIGINT cancels, for a graceful shutdown. The second
/// signal exits the process.
fn stop_signal() -> anyhow::Result<CancellationToken> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut terminate, mut interrupt) = (
        listen(SignalKind::terminate())?,
        listen(SignalKind::interrupt())?,
    );
    let stop = CancellationToken::new();
    let requested = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if requested.is_cancelled() {
                std::process::exit(1);
            }
            requested.cancel();
        }
    });
    Ok(stop)
}
