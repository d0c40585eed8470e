//! Stands in for the cluster's DNS and kube-proxy, for the master's Service alone.

use std::net::Ipv4Addr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, api::ListParams};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UdpSocket},
};

/// The address that `scripts/lab` gives pods as their DNS server. It also serves as the Service's
/// address.
const NODE_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const HEADER_BYTES: usize = 12;

/// Serves DNS and the master's Service in the background, until the test ends.
pub async fn serve(client: Client, namespace: &str) {
    let names = UdpSocket::bind((NODE_IP, 53)).await.unwrap();
    let name = format!("nodemark-master.{namespace}.svc.cluster.local.");
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, pod)) = names.recv_from(&mut query).await {
            let _ = names.send_to(&answer(&query[..length], &name), pod).await;
        }
    });

    let service = TcpListener::bind((NODE_IP, 8443)).await.unwrap();
    let slices = Api::namespaced(client, namespace);
    tokio::spawn(async move {
        while let Ok((pod, _)) = service.accept().await {
            tokio::spawn(forward(pod, slices.clone()));
        }
    });
}

/// Builds the reply to a DNS query. Only `name` resolves.
fn answer(query: &[u8], name: &str) -> Vec<u8> {
    let mut question = Vec::new();
    for part in name.split('.') {
        question.push(part.len().try_into().unwrap());
        question.extend(part.bytes());
    }
    let rest = query[HEADER_BYTES..].strip_prefix(&question[..]);
    let mut reply = query.to_vec();
    // These flags mark a reply from a recursive server. Response code 3 is NXDOMAIN.
    reply[2..4].copy_from_slice(&[0x81, if rest.is_some() { 0x80 } else { 0x83 }]);
    // Type A, class IN.
    if let Some(kind @ [0, 1, 0, 1]) = rest {
        reply[7] = 1;
        // The answer: a pointer to the question's name, its type and class, a TTL of 0, and the
        // four-byte address.
        reply.extend([&[0xc0, 12], kind, &[0; 4], &[0, 4], &NODE_IP.octets()].concat());
    }
    reply
}

/// Forwards a connection to a random ready endpoint, so a worker reaches the standby as often as
/// the leader.
async fn forward(mut pod: TcpStream, slices: Api<EndpointSlice>) -> Option<()> {
    let selector = ListParams::default().labels("kubernetes.io/service-name=nodemark-master");
    let slice = slices.list(&selector).await.ok()?.items.pop()?;
    let port = u16::try_from(slice.ports?.first()?.port?).ok()?;
    let mut endpoints = slice.endpoints;
    endpoints.retain(|it| it.conditions.as_ref().and_then(|it| it.ready) == Some(true));
    let address = fastrand::choice(endpoints)?.addresses.pop()?;
    let mut master = TcpStream::connect((address, port)).await.ok()?;
    copy_bidirectional(&mut pod, &mut master).await.ok()?;
    Some(())
}
