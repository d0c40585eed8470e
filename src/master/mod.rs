//! The master: it gathers reports and watches into a store, and a pool of updaters makes each Node
//! what the store says it should be.

pub mod admin;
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
    admin::{inspector::MAX_PLAN_BYTES, nodes::STATES},
    run::{InstanceName, Options, run},
};
