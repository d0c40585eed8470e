//! Tests of the real binary under a real kubelet, which runs real pods.
//!
//! This is one binary, so that all tests share one `scripts/lab`, which they use one at a time.
#![expect(
    clippy::unwrap_used,
    clippy::expect_used,
    reason = "a test's helpers fail by panicking"
)]

#[expect(
    dead_code,
    unused_imports,
    reason = "these tests need only a part of it"
)]
#[path = "../e2e/support/mod.rs"]
mod e2e;
#[path = "../fake_nvml/mod.rs"]
mod fake_nvml;
mod forward;
mod fpga;
mod gpus;
mod install;
mod labels;
mod lifecycle;
mod operator;
mod support;
mod topology;
mod volumes;
