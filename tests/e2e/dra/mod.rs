//! The DRA driver against a real API server. `tests/kubelet/install/dra` runs pods with it.

mod claims;
mod node;
mod slices;

#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
mod wire {
    pub mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }

    pub mod health {
        tonic::include_proto!("v1alpha1");
    }

    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
}
