//! The name and the address under which this master stands for election.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use http::Uri;

use crate::{
    api::{dial::Address, leader::LeaseHolder},
    features::names,
};

/// The flags that say how workers and admins reach this master while it leads.
#[derive(Debug, clap::Args)]
pub struct CandidateFlags {
    /// This master's pod, to which admins forward a port [default: the host's name]
    #[arg(long, value_name = "NAME", value_parser = names::parse_dns_name)]
    pod_name: Option<String>,
    /// Where standbys send workers while this master leads [default: the address of --listen; if that is every address, the one that reaches the API server]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise_address: Option<String>,
}

/// Why the address to advertise could not be determined.
#[derive(Debug, thiserror::Error)]
pub enum CandidateError {
    #[error("--advertise-address is {0:?}; write it as HOST or HOST:PORT")]
    Invalid(String),
    #[error("cannot tell this master's own address ({0}); give --advertise-address")]
    NoRoute(std::io::Error),
}

/// This master, as it appears in the Lease when it holds it.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub holder: LeaseHolder,
    /// Whether the advertised port is the one that this process has bound, and not a forwarded one.
    owns_port: bool,
}

impl Candidate {
    /// Determines the name and the address to advertise. `bound` is where this master listens.
    pub async fn new(
        flags: CandidateFlags,
        bound: SocketAddr,
        api_server: &Uri,
    ) -> Result<Self, CandidateError> {
        let written = match flags.advertise_address {
            Some(written) => written,
            None if bound.ip().is_unspecified() => {
                let own = address_towards(api_server).await;
                own.map_err(CandidateError::NoRoute)?.to_string()
            }
            None => bound.to_string(),
        };
        let host = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
        };
        Self::named(&flags.pod_name.unwrap_or_else(host), &written, bound.port())
    }

    pub(super) fn named(pod: &str, address: &str, port: u16) -> Result<Self, CandidateError> {
        let with_port = match address.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).to_string(),
            Err(_) if address.parse::<Address>().is_ok() => address.into(),
            Err(_) => format!("{address}:{port}"),
        };
        let parsed = with_port.parse::<Address>();
        Ok(Self {
            holder: LeaseHolder {
                identity: format!("{pod}_{:016x}", fastrand::u64(..)),
                address: Some(parsed.map_err(|_| CandidateError::Invalid(address.into()))?),
            },
            owns_port: with_port.ends_with(&format!(":{port}")),
        })
    }

    /// Returns whether `holder` was an earlier process in this same pod. That process must have
    /// ended, or this one could not have bound its port.
    pub(super) fn is_restart_of(&self, holder: &LeaseHolder) -> bool {
        self.owns_port && holder.pod() == self.holder.pod() && holder.address == self.holder.address
    }
}

/// Returns the local address from which `server` is reached. Connecting a UDP socket sends nothing,
/// and only makes the kernel choose a route.
async fn address_towards(server: &Uri) -> std::io::Result<IpAddr> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, server.port_u16().unwrap_or(443))).await?;
    let peer = found
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or(std::io::ErrorKind::NotFound)?;
    let any: IpAddr = if peer.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_port_gets_the_one_that_is_bound() {
        for (written, expected) in [
            ("10.0.0.7", Some("10.0.0.7:8443")),
            ("fd00::7", Some("[fd00::7]:8443")),
            ("[fd00::7]", Some("[fd00::7]:8443")),
            ("[fd00::7]:9", Some("[fd00::7]:9")),
            ("m0.example", Some("m0.example:8443")),
            ("m0.example:9", Some("m0.example:9")),
            ("", None),
            ("https://m0", None),
            ("two words", None),
        ] {
            let address = Candidate::named("pod", written, 8443).ok();
            let address = address.and_then(|it| Some(it.holder.address?.to_string()));
            assert_eq!(address.as_deref(), expected, "{written}");
        }
    }
}
