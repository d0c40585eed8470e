//! What the tests under a kubelet share.

#[path = "../../e2e/manifests/chart.rs"]
pub mod chart;
mod lab;
mod nodemark;
mod pod;

pub use lab::{Lab, NODE};
pub use nodemark::Master;
pub use pod::Pod;
