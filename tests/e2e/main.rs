//! Tests of the real binary against a real etcd and kube-apiserver. The master always runs with
//! only the permissions in `deploy/rbac`.
//!
//! This is one binary, so that all tests share a few clusters.
#![expect(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test's helpers fail by panicking"
)]

mod auth;
mod bounds;
mod brake;
mod certificates;
mod client;
mod commands;
mod conditions;
mod cordon;
mod crds;
mod dra;
mod explain;
#[path = "../fake_nvml/mod.rs"]
mod fake_nvml;
mod faults;
mod fleet;
mod fpga;
mod gpu_health;
mod gpu_labels;
mod gpu_operator;
mod gpu_status;
mod invalid_objects;
mod leader;
mod lost_rules;
mod manifests;
mod master_config;
mod missing_inputs;
mod mps;
mod objects;
mod offline;
mod openshift;
mod operation;
mod outages;
mod outputs;
mod pause;
mod plan;
mod pool;
mod prune;
mod redirect;
mod reference;
mod reload;
mod runbook;
mod safety;
mod shadow;
mod startup;
mod support;
mod takeover;
mod throttling;
mod topology;
mod unlisted_key;
mod viewer;
mod writes;
