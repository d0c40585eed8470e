//! The fuzz targets; see `docs/testing.md`. They are not part of the product, but are also built
//! for the tests, so that they are linted and stay in step with the code.
//!
//! A target takes any bytes, panics if an invariant is broken, and returns whether the input was
//! accepted as valid.
#![allow(
    clippy::unwrap_used,
    reason = "a target reports a finding by panicking"
)]

mod devices;
mod messages;
mod node;
mod parsers;
mod scratch;

type FuzzTarget = fn(&[u8]) -> bool;

/// The targets by name. `fuzz/seeds` has a valid input for each, in a file of that name.
const TARGETS: [(&str, FuzzTarget); 27] = [
    ("chart-values", parsers::chart_values),
    ("conditions", parsers::conditions),
    ("duration", parsers::duration),
    ("fault-file", devices::fault_file),
    ("features-d", parsers::features_d),
    ("gpu-host", devices::gpu_host),
    ("host-files", parsers::host_files),
    ("kernel-log", devices::kernel_log),
    ("kubelet-config", parsers::kubelet_config),
    ("master-config", parsers::master_config),
    ("node-event", messages::node_event),
    ("notes", messages::worker_messages),
    ("numa", parsers::numa),
    ("nvidia-config", parsers::nvidia_config),
    ("pattern", parsers::pattern),
    ("quantity", parsers::quantity),
    ("rdma-port", devices::rdma_port),
    ("report", node::report),
    ("review", messages::review),
    ("rules", node::rules),
    ("selector", parsers::selector),
    ("settings", parsers::settings),
    ("template", parsers::template),
    ("token", parsers::token),
    ("tracking", node::tracking),
    ("worker-config", parsers::worker_config),
    ("yaml", parsers::yaml),
];

/// Gives `input` to the target that the variable `FUZZ_TARGET` names.
///
/// # Panics
///
/// If the input makes nodemark break an invariant.
pub fn fuzz(input: &[u8]) {
    static TARGET: std::sync::LazyLock<FuzzTarget> = std::sync::LazyLock::new(|| {
        let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
        let target = TARGETS.into_iter().find(|target| target.0 == name);
        target
            .ok_or("set FUZZ_TARGET to a name in fuzz/seeds")
            .unwrap()
            .1
    });
    TARGET(input);
}

/// Splits an input that holds several values at each `~`.
fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let parts = input.split(|&byte| byte == b'~');
    parts.map(|part| part.strip_prefix(b"\n").unwrap_or(part))
}

/// Asserts that a message about an input is safe to print to a log or a terminal as it is.
fn assert_printable(message: &impl ToString) {
    let message = message.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// Returns the value of `result`, or checks that its error is printable and returns `None`.
fn accepted<T>(result: Result<T, impl ToString>) -> Option<T> {
    result.inspect_err(assert_printable).ok()
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    #[test]
    fn every_target_accepts_its_seed_and_survives_damage_to_it() {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
        assert_eq!(fs::read_dir(&seeds).unwrap().count(), TARGETS.len());
        let mut rng = fastrand::Rng::with_seed(1);
        for (name, target) in TARGETS {
            let seed = fs::read(seeds.join(name)).unwrap();
            assert!(target(&seed), "{name}");
            for _ in 0..20 {
                let mut damaged = seed.clone();
                damaged[rng.usize(..seed.len())] = rng.u8(..);
                target(&damaged);
            }
        }
    }
}
