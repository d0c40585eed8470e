//! nodemark keeps every Kubernetes Node's labels true to its hardware.
//!
//! The product is the `nodemark` binary. `docs/architecture.md` maps the code.

mod api;
#[doc(hidden)]
pub mod bench;
mod cli;
mod devices;
mod features;
mod files;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod gocompat;
mod interner;
mod master;
mod memo;
mod ops;
mod queue;
mod rules;
mod text;
mod worker;

pub use cli::main;
#[cfg(any(test, fuzzing))]
pub use fuzz::fuzz;
