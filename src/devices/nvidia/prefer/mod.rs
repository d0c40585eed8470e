//! Chooses the preferred devices for a container. Both ways of choosing are pure, and do not depend
//! on the order in which the kubelet lists what is available.

mod links;
#[cfg(test)]
mod tests;
mod usage;

pub use self::{
    links::by_links,
    usage::{HardwareSlot, by_use},
};
