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

/// The length of the accept queue. It lets the workers of a large cluster reconnect at once.
const BACKLOG: u32 = 4096;

/// Where to listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    /// `PORT` or `:PORT`: all of the host's addresses, including IPv6 ones if it has any.
    AllInterfaces(u16),
    /// `HOST:PORT`.
    Specific(SocketAddr),
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
            return Ok(Self::AllInterfaces(port));
        }
        let resolved = text.to_socket_addrs().ok();
        let address = resolved.and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        address
            .map(Self::Specific)
            .ok_or("write it as PORT, :PORT or HOST:PORT")
    }
}

/// An address could not be bound.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} ({cause}); choose another address with {flag}")]
pub struct ListenError {
    flag: &'static str,
    address: SocketAddr,
    cause: io::Error,
}

/// A bound TCP socket.
pub struct Listener {
    socket: TcpListener,
    flag: &'static str,
}

impl Listener {
    /// Binds `address`. `flag` names the command-line flag that set it, for errors and the log.
    pub fn bind(address: ListenAddress, flag: &'static str) -> Result<Self, ListenError> {
        let bind = |address| {
            listen(address).map_err(|cause| ListenError {
                flag,
                address,
                cause,
            })
        };
        let socket = match address {
            ListenAddress::Specific(address) => bind(address)?,
            ListenAddress::AllInterfaces(port) => bind((Ipv6Addr::UNSPECIFIED, port).into())
                .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into()))?,
        };
        Ok(Self { socket, flag })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Accepts connections, and runs `serve` in a task for each until it returns or `pre_auth`
    /// evicts the connection.
    pub async fn serve<F>(
        self,
        pre_auth: Arc<PreAuthLimiter>,
        serve: impl Fn(TcpStream, Connection) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Ok(address) = self.address() {
            info!(flag = self.flag, %address, "listening");
        }
        let serve = Arc::new(serve);
        loop {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // The likely cause is a lack of file descriptors, which an immediate retry
                    // would not fix.
                    warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            // This fails only if the connection is already closed.
            let _ = stream.set_nodelay(true);
            let (pre_auth, serve) = (pre_auth.clone(), serve.clone());
            tokio::spawn(async move {
                // Without the boxes, the task would keep space for the wait, and twice for serving.
                let Some((connection, evicted)) = Box::pin(pre_auth.register(peer.ip())).await
                else {
                    return;
                };
                let served = Box::pin(serve(stream, connection));
                tokio::select! {
                    () = served => {}
                    () = evicted => {}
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
