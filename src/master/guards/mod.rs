//! The guards that decide whether a write may be made, and the results of admin commands that must
//! outlive a leader.
//!
//! The [`gate`] says whether this master may write at all. The [`brake`] and [`contention`] add holds
//! to a node's list, beside those that its inputs bring.

pub mod brake;
pub mod contention;
pub mod cordons;
pub mod forgotten;
pub mod gate;
pub mod last_good_config;
pub mod lost_objects;
pub mod pause;
pub mod pool_size;
pub mod startup_taint;
