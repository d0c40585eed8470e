//! Access to NVML, through a helper process.
//!
//! A call into the library can hang forever or crash, and while it is open the driver cannot be
//! unloaded. So only a helper process loads it ([`serve()`]), and sends the worker what it finds
//! ([`Helper`]). The helper makes no decisions and saves no state.

mod error;
mod events;
mod ffi;
mod health;
mod helper;
mod links;
mod listen;
mod location;
pub mod protocol;
mod read;
mod serve;
mod wire;

use std::{io, thread};

use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

pub use self::{
    helper::Helper,
    location::{HelperFlags, HelperSource, Library, default_socket},
};

pub const SUBCOMMAND: &str = "nvml-helper";

/// Serves a socket's callers until a signal comes; without a socket, the parent. It blocks.
pub fn serve(flags: HelperFlags) -> io::Result<()> {
    let Some(socket) = flags.socket() else {
        return serve::serve(flags.library);
    };
    let listen = async move {
        let stop = CancellationToken::new();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signal, stop) = (signal(kind)?, stop.clone());
            tokio::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
        }
        listen::listen(flags, &socket, stop).await
    };
    // The caller's thread is inside a runtime, where no other can run.
    let thread = thread::Builder::new().spawn(move || {
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        runtime?.block_on(listen)
    })?;
    (thread.join()).unwrap_or_else(|_| Err(io::Error::other("the helper panicked")))
}
