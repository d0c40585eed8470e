//! The environment variables of the run. `docs/testing.md` describes them.

use std::{env, path::PathBuf};

use super::schedule::{self, Fault};

/// With fewer, 10% of the pool would be less than one node.
const MIN_NODES: usize = 30;

pub struct Settings {
    pub seed: u64,
    /// Rounds go on until this many faults have taken effect.
    pub count: u64,
    pub nodes: usize,
    pub kinds: Vec<Fault>,
    /// The build of nodemark that is tested.
    pub binary: PathBuf,
}

impl Settings {
    pub fn from_env() -> Self {
        let nodes = number("FAULT_NODES", 200).try_into().unwrap();
        assert!(nodes >= MIN_NODES, "FAULT_NODES is less than {MIN_NODES}");
        Self {
            seed: number("FAULT_SEED", 1),
            count: number("FAULT_COUNT", 1),
            kinds: env::var("FAULT_KINDS").map_or_else(
                |_| schedule::all_kinds(),
                |names| names.split(',').map(kind).collect(),
            ),
            binary: env::var_os("FAULT_BINARY")
                .map_or(env!("CARGO_BIN_EXE_nodemark").into(), PathBuf::from),
            nodes,
        }
    }
}

fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| {
        let number = value.parse();
        number.unwrap_or_else(|_| panic!("{name} is {value:?}, which is not a whole number"))
    })
}

fn kind(name: &str) -> Fault {
    let all = schedule::all_kinds();
    let found = all.iter().find(|fault| format!("{fault:?}") == name);
    *found.unwrap_or_else(|| panic!("FAULT_KINDS has {name:?}, which is none of {all:?}"))
}
