//! The master. It gathers workers' reports and watched objects into a store, and a pool of updaters
//! brings each Node into line with that store.
//!
//! Imports between its modules point one way: `run`, `term`, `server`, `admin`, `controllers`,
//! `guards`, `cache`, and then `leader`, `state`, `events`, `metrics`, `jobs`, `config`, `key` and
//! `blocking`. `fpga` sits between `run` and `server`, and `prune` is a command of its own.

pub mod admin;
mod blocking;
pub mod cache;
pub mod config;
mod controllers;
mod events;
pub mod fpga;
mod guards;
mod jobs;
pub mod key;
mod leader;
mod metrics;
pub mod prune;
mod run;
pub mod server;
mod state;
mod term;

pub use self::{
    admin::{
        inspector::MAX_PLAN_BYTES,
        states::{GpuHealth, NodeState, STATES, WorkerLink},
    },
    run::{InstanceName, Options, run},
};
