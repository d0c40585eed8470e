//! What goes over the wire: the gRPC protocol, the Kubernetes API and the custom resources.

pub mod client;
pub mod cluster;
#[cfg(test)]
mod crd_files;
mod devices;
pub mod dial;
pub mod fpga;
pub mod leader;
pub mod nfd;
pub mod protobuf;
pub mod read_retries;
pub mod sets;
pub mod topology;

/// Generated from `proto/nodemark/v1`.
#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
pub mod v1 {
    tonic::include_proto!("nodemark.v1");

    /// For gRPC reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("nodemark.v1");
}
