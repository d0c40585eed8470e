//! The messages of the kubelet and of the container runtime, generated from `proto/`.
#![allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod health {
    tonic::include_proto!("v1alpha1");
}

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

pub mod cri {
    tonic::include_proto!("runtime.v1");
}
