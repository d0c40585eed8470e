//! Listening sockets.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tracing::{info, warn};

use super::pre_auth::{Connection, PreAuthLimiter};

/// Room for the workers of a large cluster to come back at once.
const BACKLOG: u32 = 4096;

/// Where to listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    /// `PORT` or `:PORT`: every address, IPv6 too if the host has it.
    Everywhere(u16),
    /// `HOST:PORT`.
    At(SocketAddr),
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
            return Ok(Self::Everywhere(port));
        }
        let resolved = text.to_socket_addrs().ok();
        let address = resolved.and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        address
            .map(Self::At)
            .ok_or("write it as PORT, :PORT or HOST:PORT")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} ({cause}); choose another address with {flag}")]
pub struct ListenError {
    flag: &'static str,
    address: SocketAddr,
    cause: io::Error,
}

pub struct Listener {
    socket: TcpListener,
    flag: &'static str,
}

impl Listener {
    /// `flag` is the one that sets `address`.
    pub fn bind(address: ListenAddress, flag: &'static str) -> Result<Self, ListenError> {
        let bind = |address| {
            listen(address).map_err(|cause| ListenError {
                flag,
                address,
                cause,
            })
        };
        let socket = match address {
            ListenAddress::At(address) => bind(address)?,
            ListenAddress::Everywhere(port) => bind((Ipv6Addr::UNSPECIFIED, port).into())
                .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))?,
        };
        Ok(Self { socket, flag })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Runs `serve` for each connection, until it ends or the lobby turns it out.
    pub async fn serve<F>(
        self,
        pre_auth: Arc<PreAuthLimiter>,
        serve: impl Fn(TcpStream, Connection) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Ok(address) = self.address() {
            info!(flag = self.flag, %address, "listening");
        }
        loop {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once will not mend.
                    warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            // This fails only on a connection that is gone already.
            let _ = stream.set_nodelay(true);
            let (guest, turned_out) = pre_auth.enter(peer.ip());
            // Boxed, or the task would keep room for it twice.
            let connection = Box::pin(serve(stream, guest));
            tokio::spawn(async move {
                tokio::select! {
                    () = connection => {}
                    () = turned_out => {}
                }
            });
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
